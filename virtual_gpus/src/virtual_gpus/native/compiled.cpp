// Launches of kernels that nvcc compiled into a library such as PyTorch's. Their machine code cannot run here.
// Callers of <<<...>>> learn of that only through the thread's last error.
#include <utility>

#include "devices.h"

using namespace vgpu;

namespace {

thread_local cudaError_t launch_error = cudaSuccess;

cudaError_t refuse_launch() { return launch_error = cudaErrorNoKernelImageForDevice; }

}  // namespace

extern "C" {

// Other errors are not kept, since their callers are given them.
cudaError_t cudaPeekAtLastError() {
  RETURN_IF_ERROR(enter());
  RETURN_IF_ERROR(gpus[current_gpu()].sticky_error.load());
  return launch_error;
}

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  launch_error = cudaSuccess;
  return error;
}

// Anything but zero makes <<<...>>> skip the launch.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t) { return refuse_launch(); }

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return refuse_launch(); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return refuse_launch(); }

}  // extern "C"
