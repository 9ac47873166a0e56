#include "combine.h"

#include <cstring>

namespace p2ptree {
namespace {

#ifdef __x86_64__
// Every processor with AVX2 has F16C too.
const auto loop_for = __builtin_cpu_supports("avx2") ? avx2::loop_for : portable::loop_for;
#else
const auto loop_for = portable::loop_for;
#endif

}  // namespace

void combine(const Call& call, const Combination& combination, size_t bytes) {
  if (combination.source_count == 1 && combination.streamed) return loop_for(kUint8, kSum)(combination, bytes);
  if (combination.source_count > 1) {
    [[maybe_unused]] const ExactFloats exact;
    return loop_for(call.type, call.op)(combination, bytes);
  }
  for (u32 t = 0; t < combination.target_count; ++t)
    if (combination.targets[t] != combination.sources[0])
      std::memcpy(combination.targets[t], combination.sources[0], bytes);
}

}  // namespace p2ptree
