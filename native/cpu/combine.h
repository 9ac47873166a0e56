// The CPU's loops over data, in the best instruction set that this processor has.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <cstddef>

#include "../tables.h"

namespace p2ptree {

// Each target becomes the sources combined from left to right. A target may be one of the sources.
struct Combination {
  const char* const* sources;
  const u8* shifts;  // source i counts 2^shifts[i] times, and shifts[0] is 0; null for no scaling
  u32 source_count;
  char* const* targets;
  u32 target_count;
  Ending ending;
  u32 streamed = 0;  // the first targets, which are slots, to be written past the caches
};

using Loop = void (*)(const Combination&, size_t bytes);

// loops.cpp, compiled once for each instruction set.
namespace portable { Loop loop_for(u32 type, u32 op); }
namespace avx2 { Loop loop_for(u32 type, u32 op); }

// A thread may have been told to flush subnormals (torch.set_flush_denormal), and its peers not.
#ifdef __x86_64__
class ExactFloats {
 public:
  ExactFloats() { if (saved_ & kModes) _mm_setcsr(saved_ & ~kModes); }
  ~ExactFloats() { if (saved_ & kModes) _mm_setcsr(saved_); }

 private:
  static constexpr u32 kModes = 0xe040;  // flush to zero, rounding, denormals are zero
  const u32 saved_ = _mm_getcsr();
};
#else
struct ExactFloats {};
#endif

// One source is copied bit for bit.
void combine(const Call& call, const Combination& combination, size_t bytes);

}  // namespace p2ptree
