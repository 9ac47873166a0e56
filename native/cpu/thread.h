// A CPU thread's memory operations, clock and sleep.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <climits>

#include "../tables.h"

namespace p2ptree {

// A team of one.
struct Thread {
  static constexpr u32 kSize = 1;

  static u32 rank() { return 0; }
  static bool all(bool value) { return value; }

  static u64 load_relaxed(const u64* flag) { return __atomic_load_n(flag, __ATOMIC_RELAXED); }
  static u64 load_acquire(const u64* flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
  static void store_relaxed(u64* flag, u64 value) { __atomic_store_n(flag, value, __ATOMIC_RELAXED); }
  static void store_released(u64* flag, u64 value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }

  // On the CPU a post also publishes all that the rank did before it.
  static u64 load_post(const u64* word) { return load_acquire(word); }
  static void store_post(u64* word, u64 value) { store_released(word, value); }

  static u64 now_ns() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return u64(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
  }

  static void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
};

// Wakes sleepers, across processes too. A sleeper calls `listen`, looks once more for work, and only
// then calls `sleep`; whoever makes work calls `ring` afterwards. So no wake-up is lost.
class Bell {
 public:
  u32 listen() {
    __atomic_fetch_add(&listeners_, 1, __ATOMIC_SEQ_CST);
    return __atomic_load_n(&rings_, __ATOMIC_SEQ_CST);
  }

  void stop_listening() { __atomic_fetch_sub(&listeners_, 1, __ATOMIC_RELAXED); }

  void sleep(u32 rings_heard, const timespec* at_most) {
    syscall(SYS_futex, &rings_, FUTEX_WAIT, rings_heard, at_most, nullptr, 0);
  }

  void ring() {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&listeners_, __ATOMIC_RELAXED)) return;
    __atomic_fetch_add(&rings_, 1, __ATOMIC_SEQ_CST);
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

 private:
  u32 rings_ = 0, listeners_ = 0;
};

}  // namespace p2ptree
