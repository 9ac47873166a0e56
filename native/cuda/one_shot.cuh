// A small message in one trip with no fence: every device pushes to each other what that one
// needs of its input, and makes its whole result itself. Each 64-bit word carries 32 bits of data and the low half of the call's
// number, and a 64-bit store arrives whole.
//
// Calls use two buffers in turn. A sender reaches call k + 2 only after it has seen the receiver's
// post for k + 1, and by then the receiver's kernel for k has ended, so no credit is needed.
#pragma once

#include "pipeline.cuh"

namespace p2ptree {

P2PTREE_INLINE void store_stamped(Address line, u32 first, u32 second, u64 number) {
  asm volatile("st." P2PTREE_RELAXED ".global.v2.u64 [%0], {%1, %2};" ::"l"(line), "l"(number << 32 | first),
               "l"(number << 32 | second)
               : "memory");
}

P2PTREE_INLINE bool load_stamped(Address line, u32& first, u32& second, u64 number) {
  u64 a, b;
  asm volatile("ld." P2PTREE_RELAXED ".global.v2.u64 {%0, %1}, [%2];" : "=l"(a), "=l"(b) : "l"(line) : "memory");
  first = u32(a), second = u32(b);
  return (u32(a >> 32) == u32(number)) & (u32(b >> 32) == u32(number));
}

class OneShot {
 public:
  // The device's threads take the message's packs in turn, and this is number `thread` of `threads`.
  P2PTREE_INLINE OneShot(const Member& member, const Call& call, u32 thread, u32 threads)
      : member_(member), call_(call), first_(thread * kPackBytes), stride_(threads * kPackBytes) {}

  P2PTREE_INLINE void push() const {
    for (u32 offset = first_; offset < call_.bytes; offset += stride_) {
      Pack pack;
#pragma unroll 1
      for (u32 rank = 0; rank < member_.size; ++rank) {
        if (rank == 0 || input_has_parts(call_)) pack = load_input(rank, offset);
        if (sends(call_, member_.rank, rank)) store(peer(rank).shot_out, offset, pack);
      }
    }
  }

  P2PTREE_INLINE Outcome collect(const u64* order) const {
    if (!call_.output) return kDone;
    const bool copies = !combines(call_) || member_.size == 1;
#pragma unroll 1
    for (u32 owner = 0; owner < (output_has_parts(call_) ? member_.size : 1); ++owner) {
      const u32 first = combines(call_) ? order[0] : output_has_parts(call_) ? owner : call_.root;
      for (u32 offset = first_; offset < call_.bytes; offset += stride_) {
        Pack packs[1];
        Outcome outcome = fetch(first, offset, packs[0]);
        if (!copies) {
          Sum<1> sum(call_, packs);
#pragma unroll 1
          for (u32 i = 1; i < member_.size && outcome == kDone; ++i) {
            outcome = fetch(order[i], offset, packs[0]);
            sum.add(packs, 0);
          }
          sum.end(ending_of(call_, true, member_.size, 0), packs);
        }
        if (outcome != kDone) return outcome;
        store_user(call_.output + output_offset(call_, owner) + offset, call_.bytes - offset, packs[0]);
      }
    }
    return kDone;
  }

  // A stamp left alone for 2^32 calls would look fresh. So every call restamps one pack of each
  // buffer, unless its sender is doing so.
  P2PTREE_INLINE void restamp(bool in_use) const {
    if (!member_.shot_bytes) return;
    const u32 offset = u32(call_.number / 2) * kPackBytes & (member_.shot_bytes - 1);
    for (u32 rank = Warp::rank(); rank < member_.size; rank += Warp::kSize) {
      const bool arriving = in_use && offset < call_.bytes && sends(call_, rank, member_.rank);
      if (rank != member_.rank && !arriving) store(peer(rank).shot_in, offset, Pack{});
    }
  }

 private:
  P2PTREE_INLINE const Peer& peer(u32 rank) const { return at<Peer>(member_.peers)[rank]; }

  P2PTREE_INLINE Pack load_input(u32 owner, u32 offset) const {
    return load_user(call_.input + input_offset(call_, owner) + offset, call_.bytes - offset);
  }

  // A pack's halves lie in two planes, so that each of a warp's stores is contiguous.
  P2PTREE_INLINE Address line(Address buffers, u32 offset, u32 half) const {
    return buffers + ((call_.number & 1) * 2 + half) * member_.shot_bytes + offset;
  }

  P2PTREE_INLINE void store(Address buffers, u32 offset, const Pack& pack) const {
    store_stamped(line(buffers, offset, 0), pack.words[0], pack.words[1], call_.number);
    store_stamped(line(buffers, offset, 1), pack.words[2], pack.words[3], call_.number);
  }

  P2PTREE_INLINE Outcome fetch(u32 rank, u32 offset, Pack& pack) const {
    if (rank == member_.rank) {
      pack = load_input(rank, offset);
      return kDone;
    }
    const Address buffers = peer(rank).shot_in;
    WaitLimit limit(member_, call_);
    while (!(load_stamped(line(buffers, offset, 0), pack.words[0], pack.words[1], call_.number) &
             load_stamped(line(buffers, offset, 1), pack.words[2], pack.words[3], call_.number))) {
      if (const Outcome outcome = limit.check()) {
        Warp::store_relaxed(&at<Status>(member_.status)->awaited, rank + 1);
        return outcome;
      }
    }
    return kDone;
  }

  const Member& member_;
  const Call& call_;
  const u32 first_, stride_;
};

}  // namespace p2ptree
