// The C part of the runtime API, which is all that CuPy's runtime module uses.
#pragma once
#include <cuda_runtime_api.h>
#include <driver_functions.h>
