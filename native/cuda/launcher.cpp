#include "launcher.h"

#include <cstddef>

namespace p2ptree {
namespace {

using namespace driver;

constexpr size_t kKeptCaptures = 64;  // more than are ever open at once

Handle new_event() {
  Handle event;
  create_event(&event, kDisableTiming);
  return event;
}

}  // namespace

Handle Launcher::add_gpu(Handle function, u32 threads, std::vector<Device> devices) {
  Gpu gpu = {0, function, 0, new_event(), new_event(), threads, std::move(devices), {}, nullptr, 0};
  get_context(&gpu.context);
  create_stream(&gpu.own_stream, kNonBlocking);
  gpus_.push_back(std::move(gpu));
  return gpus_.back().own_stream;
}

bool Launcher::add_gate(Address statuses, Address statuses_on_gpu, u32 size) {
  Gpu& gpu = gpus_.back();
  std::vector<u32> ranks;
  for (const auto& [position, rank, member] : gpu.devices) ranks.push_back(rank);
  gpu.knock = statuses_on_gpu + ranks[0] * sizeof(Status) + offsetof(Status, knock);
  if (wait_for_value.status(gpu.own_stream, gpu.knock, 0, kWaitUntilEqual) != 0) return false;
  record_event(gpu.ended, gpu.own_stream, 0);
  gpu.gate = new Gate(at<Status>(statuses), size, std::move(ranks));
  return true;
}

// Returns the stream's capture, if it has one that holds a call or is about to.
Launcher::Capture* Launcher::wait_for_earlier_calls(Gpu& gpu, Handle stream, bool will_record) {
  int status = 0;
  u64 id = 0;
  // The legacy stream is never captured, and asking is an error while another stream is.
  if (stream > kLegacyStream) capture_info(stream, &status, &id, nullptr, nullptr, nullptr);
  if (status != kCapturing) return wait_for_event(stream, gpu.ended, 0), nullptr;

  for (Capture& capture : gpu.captures)
    if (capture.id == id) return wait_for_event(stream, capture.last_call, 0), &capture;
  wait_for_event(stream, gpu.ended, kExternal);
  if (!will_record) return nullptr;
  gpu.captures.push_front({id, gpu.captures.size() < kKeptCaptures ? new_event() : gpu.captures.back().last_call});
  if (gpu.captures.size() > kKeptCaptures) gpu.captures.pop_back();
  return &gpu.captures.front();
}

// Devices that share the GPU share the launch, on the first one's stream.
void Launcher::launch_on(Gpu& gpu, const ProcessCall& call, Launch& launch) {
  const Handle stream = call.parts.at(std::get<0>(gpu.devices[0])).stream;
  const auto join = [&gpu](Handle waiting, Handle awaited) {
    if (waiting != awaited) record_event(gpu.joined, awaited, 0), wait_for_event(waiting, gpu.joined, 0);
  };
  u32 count = 0;
  for (const auto& [position, rank, member] : gpu.devices) {
    const Part& part = call.parts.at(position);
    launch.members[count++] = {member, part.input, part.output};
    join(stream, part.stream);
  }

  const Capture* capture = wait_for_earlier_calls(gpu, stream, true);
  launch.gated = gpu.gate != nullptr;
  if (gpu.gate) {
    write_value(stream, gpu.knock, std::clamp<u64>(launch.call.timeout_ns / 1'000'000, 1, ~0u), 0);
    wait_for_value(stream, gpu.knock, 0, kWaitUntilEqual);
  }
  void* arguments[] = {&launch};
  launch_kernel(gpu.function, count * launch.workers, 1, 1, gpu.threads, 1, 1, 0, stream, arguments, nullptr);
  record_event(gpu.ended, stream, capture ? kExternal : 0);
  if (capture) record_event(capture->last_call, stream, 0);

  for (const auto& [position, rank, member] : gpu.devices) join(call.parts[position].stream, stream);
}

void Launcher::launch(const ProcessCall& call, u32 program, u32 workers, u64 timeout_ns) {
  Launch launch = {call.common, program, workers, false, {}};
  launch.call.timeout_ns = timeout_ns;
  ContextScope scope;
  for (Gpu& gpu : gpus_) scope.select(gpu.context), launch_on(gpu, call, launch);
}

void Launcher::precede(Handle stream) {
  ContextScope scope;
  scope.select(gpus_.at(0).context);
  wait_for_earlier_calls(gpus_[0], stream, false);
}

bool Launcher::has_ended() const {
  ContextScope scope;
  for (const Gpu& gpu : gpus_) {
    scope.select(gpu.context);
    int mode = kRelaxedCapture;  // or the query would ruin a capture that any thread has begun
    swap_capture_mode(&mode);
    const int status = query_event.status(gpu.ended);
    swap_capture_mode(&mode);
    if (status == kNotReady) return false;
    query_event.check(status);
  }
  return true;
}

void Launcher::close() {
  ContextScope scope;
  while (!gpus_.empty()) {
    const Gpu gpu = std::move(gpus_.back());
    gpus_.pop_back();
    delete gpu.gate;
    scope.select(gpu.context);
    for (const Capture& capture : gpu.captures) destroy_event(capture.last_call);
    destroy_event(gpu.ended), destroy_event(gpu.joined), destroy_stream(gpu.own_stream);
  }
}

}  // namespace p2ptree
