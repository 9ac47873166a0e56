// How a CPU rank waits: it spins, then offers its core, then sleeps.
#pragma once

#include <sched.h>

#include <functional>

#include "../protocol.h"
#include "thread.h"

namespace p2ptree {

// Called every few milliseconds of a wait. It may set the abort word, or throw.
using Lookout = std::function<void()>;

class Waiter {
 public:
  Waiter(Member& member, const Call& call, Bell& bell, bool crowded, const Lookout& lookout)
      : member_(member), call_(call), bell_(bell), lookout_(lookout), spins_(crowded ? 0 : kSpins) {}
  ~Waiter() { reset(); }

  void reset() {
    if (listening_) bell_.stop_listening();
    listening_ = false;
    polls_ = since_ns_ = 0;
  }

  // `last` is one more than the rank that was waited for, or 0.
  void all_arrived(u32 last) {
    if (since_ns_) Thread::store_relaxed(&status().waited_ns[last - 1], member_.waited_ns[last - 1] += Thread::now_ns() - since_ns_);
    reset();
  }

  // Wakes whoever sleeps on the flag.
  void publish(u64* flag, u64 count) { Thread::store_released(flag, count), bell_.ring(); }

  Outcome idle() {
    if (polls_++ < spins_) return Thread::pause(), kDone;
    const u64 now_ns = Thread::now_ns();
    if (!since_ns_) since_ns_ = looked_ns_ = now_ns;
    if (now_ns - since_ns_ < kYieldNs) return sched_yield(), kDone;

    if (!listening_) {
      listening_ = true;
      rings_ = bell_.listen();
      return kDone;
    }
    // Before the sleep, so that the last poll is newer than the news that ends the wait.
    if (const Outcome outcome = overdue<Thread>(member_, call_, since_ns_)) return outcome;
    Thread::store_relaxed(&status().heartbeat_ns, now_ns);
    if (now_ns - looked_ns_ >= kLookNs) looked_ns_ = now_ns, lookout_();
    const timespec nap = {0, kLookNs};
    bell_.sleep(rings_, &nap);
    bell_.stop_listening();
    listening_ = false;
    return kDone;
  }

 private:
  // The spin is a few microseconds: two ranks can land on one core even when there is one for each.
  static constexpr u64 kSpins = 128;
  static constexpr u64 kYieldNs = 500'000;
  static constexpr long kLookNs = 20'000'000;

  Status& status() const { return *at<Status>(member_.status); }

  Member& member_;
  const Call& call_;
  Bell& bell_;
  const Lookout& lookout_;
  const u64 spins_;
  u64 polls_ = 0, since_ns_ = 0, looked_ns_ = 0;
  u32 rings_ = 0;
  bool listening_ = false;
};

}  // namespace p2ptree
