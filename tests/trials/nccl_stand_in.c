// A libnccl.so.2 for CuPy's own binding to load. Each call goes to one function of the test.
#include <signal.h>
#include <stddef.h>

int (*handler)(const char* name, size_t a, size_t b, size_t c, size_t d, size_t e, size_t f, size_t g);

#define HANDLED(name) \
  int name(size_t a, size_t b, size_t c, size_t d, size_t e, size_t f, size_t g) { \
    return handler(#name, a, b, c, d, e, f, g); \
  }

HANDLED(ncclAllGather) HANDLED(ncclAllReduce) HANDLED(ncclBcast) HANDLED(ncclBroadcast)
HANDLED(ncclCommAbort) HANDLED(ncclCommCount) HANDLED(ncclCommCuDevice) HANDLED(ncclCommDestroy)
HANDLED(ncclCommInitAll) HANDLED(ncclCommInitRankConfig)
HANDLED(ncclCommSplit) HANDLED(ncclCommUserRank) HANDLED(ncclGetUniqueId) HANDLED(ncclGetVersion)
HANDLED(ncclGroupEnd) HANDLED(ncclGroupStart) HANDLED(ncclRecv) HANDLED(ncclReduce)
HANDLED(ncclReduceScatter) HANDLED(ncclSend)

// Polls are answered here, since a Ctrl-C that lands in a Python callback is lost.
int async_error, interrupts_poll;

int ncclCommGetAsyncError(void* communicator, int* error) {
  *error = async_error;
  if (interrupts_poll) interrupts_poll = 0, raise(SIGINT);
  return 0;
}

const char* ncclGetErrorString(int status) { return "as the test asked"; }
