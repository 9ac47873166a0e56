// Chooses how a rank writes to a ring that it never reads, by trying both ways.
//
// Between cores that share a cache, ordinary stores are much the quicker. Between chiplets or sockets,
// stores that stream past the caches are. Ranks move and nothing says which case holds, so each period
// of traffic starts with a short trial of each. Periods are counted in bytes, which keeps ranks in step.
#pragma once

#include <algorithm>

#include "thread.h"

namespace p2ptree {

class StoreTrial {
 public:
  // Calls `move(streams)` for a step of that many bytes.
  template <class Move>
  void step(u64 bytes, Move move) {
    const u64 trial = position_ / kTrialBytes;
    if (trial >= 2) {
      move(100 * ns_[1] * bytes_[0] < kStreamingPercent * ns_[0] * bytes_[1]);
    } else if (position_ % kTrialBytes < kSettlingBytes) {
      move(trial == 1);
    } else {
      const u64 started_ns = Thread::now_ns();
      move(trial == 1);
      ns_[trial] += std::min(Thread::now_ns() - started_ns, kLongestStepNs);
      bytes_[trial] += bytes;
    }
    position_ += bytes;
    if (position_ >= kPeriodBytes) *this = {};
  }

 private:
  static constexpr u64 kTrialBytes = 2 << 20, kPeriodBytes = 36 * kTrialBytes;
  static constexpr u64 kSettlingBytes = 1 << 20;  // the rings still hold chunks written the other way
  static constexpr u64 kLongestStepNs = 250'000;  // a longer one was preempted
  // The writer does not see its readers wait for memory, so streaming must win clearly. Measured on an
  // EPYC, its steps take under 40% of the time between chiplets, and seldom under 60% within one.
  static constexpr u64 kStreamingPercent = 60;

  u64 position_ = 0;
  u64 ns_[2] = {}, bytes_[2] = {};
};

}  // namespace p2ptree
