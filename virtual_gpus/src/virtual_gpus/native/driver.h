// What the calls of the driver API share.
#pragma once
#include <cuda.h>

#include "devices.h"

namespace vgpu {

// The two APIs number their errors alike.
inline CUresult driver(cudaError_t error) { return CUresult(error); }

// Unlike the runtime's calls, the driver's do not give a thread its context.
inline cudaError_t enter_bound_context() {
  CUcontext context;
  RETURN_IF_ERROR(cudaError_t(cuCtxGetCurrent(&context)));
  return context ? enter_context() : cudaErrorDeviceUninitialized;
}

}  // namespace vgpu
