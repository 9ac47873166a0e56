"""Virtual GPUs under the real CuPy, NVRTC and pynvml. Start with `virtual-gpus SOURCE -- COMMAND`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from virtual_gpus.observe import Counters, counters, paused

__all__ = ["Counters", "counters", "paused"]


def __getattr__(name: str) -> Any:
    # Loaded on demand, so that the translator starts quickly.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from virtual_gpus import observe

    return getattr(observe, name)
