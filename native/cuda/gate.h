// A GPU that drives a display may not run a kernel for long, so its stream waits for late ranks instead.
//
// The stream writes the call's timeout in milliseconds to `Status::knock`, and waits until that is 0 again.
// A thread clears it once all ranks have come, or the call is lost. It needs neither CUDA nor the GIL, so
// it works whatever the caller is doing, and for a replayed graph too.
#pragma once

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "../cpu/thread.h"
#include "../protocol.h"

namespace p2ptree {

inline Post post_in(const Status& status, u64 number) {
  const Post& post = status.posts[number & 1];
  return {{Thread::load_post(&post.words[0]), Thread::load_post(&post.words[1])}};
}

inline bool has_arrived(const Status& status, u64 number) {
  return Thread::load_relaxed(&status.ready_for) >= number || is_post_of(post_in(status, number), number);
}

class Gate {
 public:
  // `ranks` are those on the GPU, and the first one's Status has the knock.
  Gate(Status* statuses, u32 size, std::vector<u32> ranks)
      : statuses_(statuses), size_(size), ranks_(std::move(ranks)), keeper_([this] { keep(); }) {}

  ~Gate() {
    closing_ = true;
    keeper_.join();
  }

 private:
  static constexpr u64 kYieldNs = 1'000'000, kLongestNapNs = 1'000'000;

  template <class Done>
  bool wait_until(Done done, u64 at_most_ns = ~0ull) const {
    for (const u64 started_ns = Thread::now_ns(); !done();) {
      const u64 waited_ns = Thread::now_ns() - started_ns;
      if (closing_ || waited_ns > at_most_ns) return false;
      if (waited_ns < kYieldNs) std::this_thread::yield();
      else std::this_thread::sleep_for(std::chrono::nanoseconds(std::min(waited_ns / 50, kLongestNapNs)));
    }
    return true;
  }

  void keep() const {
    Status& own = statuses_[ranks_[0]];
    u32* knock = reinterpret_cast<u32*>(&own.knock);
    const auto timeout_ns = [knock] { return __atomic_load_n(knock, __ATOMIC_ACQUIRE) * 1'000'000ull; };
    while (wait_until(timeout_ns)) {
      // The stream has waited for this GPU's earlier calls.
      const u64 number = std::max(Thread::load_relaxed(&own.finished), kFirstCount) + 1;
      for (const u32 rank : ranks_) Thread::store_relaxed(&statuses_[rank].ready_for, number);
      const auto has_come = [number](const Status& other) { return has_arrived(other, number); };
      // A rank whose own gate has given up still looks as if it had come.
      const auto has_given_up = [number](const Status& other) {
        return Thread::load_relaxed(&other.outcome) && Thread::load_relaxed(&other.finished) < number;
      };
      const auto is_lost = [&] { return std::any_of(statuses_, statuses_ + size_, has_given_up); };
      const u64 started_ns = Thread::now_ns();
      const Status *const end = statuses_ + size_, *last = end;  // to come
      const auto may_pass = [&] {
        const Status* absent = std::find_if_not<const Status*>(statuses_, end, has_come);
        if (absent == end) return true;
        last = absent;
        const u64 abort_from = Thread::load_relaxed(&own.abort_from);
        return (abort_from && abort_from <= number) || is_lost();
      };
      if ((!wait_until(may_pass, timeout_ns()) || is_lost()) && !Thread::load_relaxed(&own.outcome)) {
        const Status* absent = std::find_if_not(statuses_, statuses_ + size_, has_come);
        if (absent != statuses_ + size_) Thread::store_relaxed(&own.absent, absent - statuses_ + 1);
        for (const u32 rank : ranks_) {
          Thread::store_relaxed(&statuses_[rank].abort_from, number);
          Thread::store_relaxed(&statuses_[rank].timeout_ns, timeout_ns());
          Thread::store_released(&statuses_[rank].outcome, kTimeout);
        }
      }
      if (last != end) __atomic_fetch_add(&own.gated_ns[last - statuses_], Thread::now_ns() - started_ns, __ATOMIC_RELAXED);
      __atomic_store_n(knock, 0, __ATOMIC_RELEASE);
    }
  }

  Status* const statuses_;
  const u32 size_;
  const std::vector<u32> ranks_;
  std::atomic<bool> closing_{false};
  std::thread keeper_;
};

}  // namespace p2ptree
