// The toolkit/ folder supplies the few headers that CUDA's runtime wheel includes but does not ship.
// This one gives CUDA's qualifiers their meaning for a host compiler.
#pragma once
#define __host__
#define __device__
#define __device_builtin__
#define __cudart_builtin__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define CUDARTAPI
#define CUDARTAPI_CDECL
