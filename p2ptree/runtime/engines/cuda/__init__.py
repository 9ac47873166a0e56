"""The CUDA engine. Importing this package loads CuPy."""

import p2ptree.runtime.gpu  # noqa: F401  (its error says how to install CuPy)
