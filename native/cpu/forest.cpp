#include "forest.h"

#include <algorithm>

#include "combine.h"

namespace p2ptree {
namespace {

constexpr u64 kPartialBytes = 16 << 10;  // a tree's partial sums stay in the first-level cache
static_assert(kPartialBytes >= kMaxDevices * kGrainBytes);
constexpr u64 kCopyBytes = 64 << 10;  // a copy's source stays in the second

// The outputs that take the message which `owner` owns.
u32 outputs_at(const Call& call, const Arrays& arrays, u32 owner, u64 offset, char** targets) {
  if (input_has_parts(call)) return targets[0] = arrays.outputs[owner] + offset, 1;
  u32 count = 0;
  for (u32 rank = 0; rank < arrays.size; ++rank)
    if (arrays.outputs[rank]) targets[count++] = arrays.outputs[rank] + output_offset(call, owner) + offset;
  return count;
}

void copy(const Call& call, const Arrays& arrays, u32 owner, u64 begin, u64 end) {
  for (u64 offset = begin; offset < end; offset += kCopyBytes) {
    char* targets[kMaxDevices];
    const u32 target_count = outputs_at(call, arrays, owner, offset, targets);
    for (u32 t = 0; t < target_count; ++t)
      transfer({arrays.inputs[owner] + offset, targets[t], streams_result(call, arrays.size)}, std::min(kCopyBytes, end - offset));
  }
}

void sum_piece(const Call& call, const Arrays& arrays, const std::vector<Branch>& branches, u64 offset,
               u64 bytes) {
  alignas(kGrainBytes) char all_partials[kPartialBytes];
  char* partials = all_partials;
  const char* totals[kMaxDevices];  // each device's subtree, summed
  u8 total_shifts[kMaxDevices];
  const u32 owner = std::get<0>(branches.back());
  for (u32 rank = 0; rank < arrays.size; ++rank)
    totals[rank] = arrays.inputs[rank] + input_offset(call, owner) + offset, total_shifts[rank] = 0;

  for (const Branch& branch : branches) {
    const auto& [rank, shift, children] = branch;
    const char* sources[kMaxDevices];
    u8 shifts[kMaxDevices];
    u32 source_count = 1;
    sources[0] = totals[rank], shifts[0] = 0;
    for (const u32 child : children) sources[source_count] = totals[child], shifts[source_count++] = total_shifts[child];

    const bool is_root = &branch == &branches.back();
    char* targets[kMaxDevices];
    targets[0] = partials;
    const u32 target_count = is_root ? outputs_at(call, arrays, owner, offset, targets) : 1;
    const Ending ending = ending_of(call, is_root, arrays.size, shift);
    combine(call, {sources, travels_scaled(call) ? shifts : nullptr, source_count, targets, target_count, ending}, bytes);
    if (is_root) return;
    totals[rank] = partials, total_shifts[rank] = shift;
    partials += (bytes + kGrainBytes - 1) / kGrainBytes * kGrainBytes;
  }
}

}  // namespace

void Forest::run(const Call& call, const Arrays& arrays, u64 begin, u64 end) const {
  if (!combines(call)) {
    for (u32 owner = 0; owner < arrays.size; ++owner)
      if (gives(call, owner) && arrays.inputs[owner]) copy(call, arrays, owner, begin, end);
    return;
  }
  for (const auto& [share_begin, share_end, branches] : trees_) {
    if (input_has_parts(call) && !arrays.outputs[std::get<0>(branches.back())]) continue;
    const u64 first = std::max(begin, share_offset(call.bytes, share_begin));
    const u64 limit = std::min(end, share_offset(call.bytes, share_end));
    const u64 partials = branches.size() - 1;
    const u64 piece = partials ? kPartialBytes / partials / kGrainBytes * kGrainBytes : end - begin;
    for (u64 offset = first; offset < limit; offset += piece)
      sum_piece(call, arrays, branches, offset, std::min(piece, limit - offset));
  }
}

}  // namespace p2ptree
