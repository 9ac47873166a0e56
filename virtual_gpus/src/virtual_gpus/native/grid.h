// Running a kernel. Every CUDA thread is a fiber, and one Worker, on one OS thread, runs all the
// blocks that are resident together. A fiber gives way at a barrier, at a warp collective, and when
// it polls; a worker whose fibers only poll sleeps until another GPU stores a flag.
#pragma once
#include <array>

#include "kernel_abi.h"
#include "memory.h"
#include "streams.h"

namespace vgpu {

struct Function {
  std::string name;
  int gpu;
  const PtxKernel* kernel;
  std::vector<u64> variables;
};

struct Launch {
  std::shared_ptr<const Function> function;
  std::array<u32, 3> grid, block;
  u32 dynamic_shared_bytes;
  std::vector<u8> parameters;

  u64 block_count() const { return u64(grid[0]) * grid[1] * grid[2]; }
  u32 block_threads() const { return block[0] * block[1] * block[2]; }
  u64 shared_bytes() const { return u64(function->kernel->shared_bytes) + dynamic_shared_bytes; }
};

// The most threads that run side by side, in a kernel whose blocks may wait for one another.
constexpr u64 kMaxResidentThreads = 1 << 16;

void run_grid(const Launch& launch, Stream& stream);

struct Worker;
struct Block;

struct Thread : PtxThread {
  Worker* worker;
  Block* block;
  void* stack_pointer;
  race::Identity* identity;

  // The warp collective that it waits at, and the outcome.
  u32 collective, mask, value, source_lane;
  PtxExchange exchanged;
  PtxVotes votes;

  // One recent flag load. Meeting it again unchanged shows that the thread is going round a loop.
  u64 watched_address, watched_value;
  u32 loads_since_watch, watch_span;
};

struct Warp {
  Thread* lanes;
  u32 live, waiting;
};

struct Barrier {
  u32 expected_threads = 0, arrived_warps = 0;
  u32 waiting_warps = 0;  // A bit for each.
  PtxVotes votes{};
  race::Token order;
};

struct Block {
  Thread* threads;
  char* stacks;
  char* shared;
  u32 live_warps = 0;
  std::array<Warp, 32> warps;
  std::array<Barrier, 16> barriers;
};

// A range of addresses that this GPU has been found to have the right to use.
struct Window {
  u64 address = 0, size = 0;
  char* bytes = nullptr;
  u64 xor_mask = 0;
  Damage damage = Damage::kNone;
  std::shared_ptr<Allocation> allocation;  // Null for stacks and parameters.
  u64 loaded_bytes = 0, stored_bytes = 0;
  bool flag_stored = false;
};

struct Worker {
  const Launch& launch;
  const int gpu;
  const u64 shared_bytes = launch.shared_bytes();
  void* stack_pointer = nullptr;
  std::vector<Thread*> ready;

  Window private_memory;
  std::deque<Window> windows;
  std::array<Window*, 256> window_at_site;

  // What happened in this round of the ready threads.
  bool stored = false, flag_stored = false, polled_in_vain = false;

  void forget_windows();  // Also adds their traffic to the counters.
  void ring_bells();
};

// Leaves the thread until something puts it among the ready ones.
void suspend(Thread& thread);
void give_way(Thread& thread);
[[noreturn]] void fault(Thread& thread, cudaError_t error, const char* reason);

// Lets those go on that were waiting only for a thread which has ended.
void leave_collectives(Thread& thread);

}  // namespace vgpu
