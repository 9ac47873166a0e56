// Names and texts of errors. The launcher reads them from CUDA's own runtime library and headers.
#include <cuda.h>

#include "devices.h"

using namespace vgpu;

namespace {
const char* error_text(const char* table, int error) {
  const std::string* text = fact(table, error);
  return text ? text->c_str() : "unrecognized error code";
}
}  // namespace

extern "C" {

const char* cudaGetErrorName(cudaError_t error) { return error_text("error_name", error); }
const char* cudaGetErrorString(cudaError_t error) { return error_text("error_text", error); }

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error_text("driver_error_name", error);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error_text("error_text", error);
  return CUDA_SUCCESS;
}

}  // extern "C"
