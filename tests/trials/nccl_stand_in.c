// A libnccl.so.2 for CuPy's own binding to load. Each call goes to one function of the test.
#include <stddef.h>

int (*handler)(const char* name, size_t a, size_t b, size_t c, size_t d, size_t e, size_t f, size_t g);

#define HANDLED(name) \
  int name(size_t a, size_t b, size_t c, size_t d, size_t e, size_t f, size_t g) { \
    return handler(#name, a, b, c, d, e, f, g); \
  }

HANDLED(ncclAllGather) HANDLED(ncclAllReduce) HANDLED(ncclBcast) HANDLED(ncclBroadcast)
HANDLED(ncclCommAbort) HANDLED(ncclCommCount) HANDLED(ncclCommCuDevice) HANDLED(ncclCommDestroy)
HANDLED(ncclCommGetAsyncError) HANDLED(ncclCommInitAll) HANDLED(ncclCommInitRankConfig)
HANDLED(ncclCommSplit) HANDLED(ncclCommUserRank) HANDLED(ncclGetUniqueId) HANDLED(ncclGetVersion)
HANDLED(ncclGroupEnd) HANDLED(ncclGroupStart) HANDLED(ncclRecv) HANDLED(ncclReduce)
HANDLED(ncclReduceScatter) HANDLED(ncclSend)

const char* ncclGetErrorString(int status) { return "as the test asked"; }
