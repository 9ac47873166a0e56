// Puts an engine's calls on CUDA streams, so that they run in the order made, whatever their streams.
//
// Each GPU has an event, `ended`, that every call waits for and then records. A captured call does so by
// external event nodes, which act when the graph is replayed. Those do not order the nodes of one graph,
// so the calls of a capture are also chained by an ordinary event that is kept for its id.
#pragma once

#include <deque>
#include <tuple>
#include <vector>

#include "../process_call.h"
#include "driver.h"
#include "gate.h"

namespace p2ptree {

// Only `close` frees anything, since a forked child must not, nor a process whose kernels are stuck.
class Launcher {
 public:
  // A device's position among a call's parts, its rank, and the address of its Member on the GPU.
  using Device = std::tuple<u32, u32, Address>;

  // Adds the GPU of the current context, and returns a stream for the calls that have none of their own.
  driver::Handle add_gpu(driver::Handle function, u32 threads, std::vector<Device> devices);

  // Gives the GPU just added a gate, unless the driver cannot make a stream wait. The job's Status records
  // lie at `statuses` for the host and at `statuses_on_gpu` for that GPU.
  bool add_gate(Address statuses, Address statuses_on_gpu, u32 size);

  // One launch a GPU. It blocks only while the driver's queue is full.
  void launch(const ProcessCall& call, u32 program, u32 workers, u64 timeout_ns);

  // Makes a stream of the first GPU wait for the calls so far.
  void precede(driver::Handle stream);

  bool has_ended() const;
  void close();

 private:
  struct Capture {
    u64 id;
    driver::Handle last_call;
  };

  struct Gpu {
    driver::Handle context, function, own_stream, ended, joined;
    u32 threads;
    std::vector<Device> devices;
    std::deque<Capture> captures;  // the latest first
    Gate* gate;
    Address knock;
  };

  static Capture* wait_for_earlier_calls(Gpu& gpu, driver::Handle stream, bool will_record);
  static void launch_on(Gpu& gpu, const ProcessCall& call, Launch& launch);

  std::vector<Gpu> gpus_;
};

}  // namespace p2ptree
