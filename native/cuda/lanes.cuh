// The state machine that runs a block's lanes, in its first warp. Thread i looks after links i, i + 32, ...
// of every lane. A Mover moves the data of the steps that it is given, in order, and decides how to wait.
//
// A step starts only when all of its sources have data and all of its targets have room. So no step
// blocks, and one worker can serve any number of lanes.
#pragma once

#include "../protocol.h"
#include "memory.cuh"

namespace p2ptree {

// One chunk's work. An address of 0 is skipped.
struct Step {
  Lane* lane;
  Address input, output;  // in the user's arrays, so of any alignment
  u32 bytes;
  u32 source_count, target_count;
  bool combines;  // the input with the sources; otherwise there is one of them, to be copied
  Ending ending;
  Address sources[kMaxDevices];
  Address targets[kMaxDevices];
  u8 shifts[kMaxDevices];  // of the sources
};

// Runs a worker's lanes for one call.
class Worker {
 public:
  P2PTREE_INLINE Worker(Member& member, const Call& call, Lane* lanes, u32 lane_count)
      : member_(member), call_(call), lanes_(lanes), lane_count_(lane_count) {
    u32 working = 0;
    for (u32 i = Warp::rank(); i < lane_count; i += Warp::kSize) working += prepare(lanes[i]);
    unfinished_ = Warp::sum(working);
    Warp::sync();
  }

  P2PTREE_INLINE bool has_work() const { return unfinished_ != 0; }

  template <class Mover>
  P2PTREE_INLINE Outcome run(Mover& mover) {
    Outcome outcome = kDone;
    while (outcome == kDone && (unfinished_ || !agreed_ || mover.busy())) {
      if (!agreed_) {
        const Verdict verdict = compare_posts<Warp>(member_, call_, absent_);
        if (verdict == kDisagreed) outcome = kMismatch;
        if (verdict == kAgreed) {
          agreed_ = true;
          mover.all_arrived(Warp::most(absent_));
        }
        if (verdict != kPending) continue;
      }
      if (Lane* lane = mover.has_room() ? next_ready() : nullptr) {
        begin(*lane, mover.next());
        mover.start();
      } else if (mover.busy()) {
        signal(*mover.await_oldest().lane);
        mover.signalled();
      } else {
        outcome = mover.idle();
      }
    }
    while (mover.busy()) signal(*mover.await_oldest().lane);
    if (outcome == kTimeout) agreed_ ? name_stalled_link() : name_absent_rank();
    return outcome;
  }

 private:
  P2PTREE_INLINE bool in_use(const Link& link) const {
    return link.roots[call_.collective][call_.root / 64] >> (call_.root % 64) & 1;
  }

  P2PTREE_INLINE bool reads_input(const Lane& lane) const { return lane.role != kDown && gives(call_, member_.rank); }

  // A rank whose input is the result has it on the way up.
  P2PTREE_INLINE bool stores_output(const Lane& lane) const {
    return call_.output && lane.role != (gives_alone(call_, member_.rank) ? kDown : kUp);
  }

  P2PTREE_INLINE bool prepare(Lane& lane) const {
    const Link* links = at<Link>(lane.links);
    const u64 first = share_offset(call_.bytes, lane.share_begin);
    const bool used = lane.role == kRoot || in_use(links[lane.role == kUp ? lane.sources : 0]);
    lane.limit = used ? share_offset(call_.bytes, lane.share_end) : first;
    // A ringful of chunks for each slice keeps every hop busy, as long as a chunk repays its signal.
    lane.chunk_bytes = lane.least_chunk_bytes;
    while (lane.chunk_bytes < lane.slot_bytes && lane.chunk_bytes * lane.slices * kSlots < lane.limit - first)
      lane.chunk_bytes *= 2;
    lane.cursor = first + lane.slice * lane.chunk_bytes;
    return lane.cursor < lane.limit;
  }

  // Polling is relaxed. The acquire that follows a success makes a source's data visible, or orders
  // a target's reads of the slot before our writes.
  P2PTREE_INLINE bool link_ready(const Link& link, bool is_source) const {
    RingEnd& ring = *at<RingEnd>(link.ring);
    const u64 needed = ring.begun + 1 - (is_source ? 0 : kSlots);
    if (ring.seen >= needed) return true;
    if (Warp::load_relaxed(at<u64>(ring.watch)) < needed) return false;
    ring.seen = Warp::load_acquire(at<u64>(ring.watch));
    return true;
  }

  P2PTREE_INLINE bool ready(Lane& lane) const {
    if (lane.cursor >= lane.limit) return false;
    if (!agreed_ && (lane.role != kUp || stores_output(lane))) return false;
    Link* links = at<Link>(lane.links);
    bool all = true;
    for (u32 i = Warp::rank(); i < lane.sources + lane.targets && all; i += Warp::kSize)
      all = !in_use(links[i]) || link_ready(links[i], i < lane.sources);
    return Warp::all(all);
  }

  P2PTREE_INLINE Lane* next_ready() {
    for (u32 tries = 0; tries < lane_count_; ++tries) {
      Lane& lane = lanes_[turn_];
      turn_ = turn_ + 1 == lane_count_ ? 0 : turn_ + 1;
      if (ready(lane)) return &lane;
    }
    return nullptr;
  }

  P2PTREE_INLINE void begin(Lane& lane, Step& step) {
    Link* links = at<Link>(lane.links);
    const bool sums = combines(call_) && lane.role != kDown && lane.sources;
    for (u32 i = Warp::rank(); i < lane.sources + lane.targets; i += Warp::kSize) {
      Link& link = links[i];
      Address slot = 0;
      if (in_use(link)) {
        RingEnd& ring = *at<RingEnd>(link.ring);
        slot = ring.slots + ring.begun++ % kSlots * lane.slot_bytes;
      }
      if (i >= lane.sources) {
        step.targets[i - lane.sources] = slot;
      } else if (slot) {
        step.sources[sums ? i : 0] = slot;
        step.shifts[i] = travels_scaled(call_) ? link.shift : 0;
      }
    }
    const u64 cursor = lane.cursor, next = cursor + lane.chunk_bytes * lane.slices;
    if (next >= lane.limit) --unfinished_;
    Warp::sync();  // all have read the lane before it advances
    if (Warp::rank() == 0) {
      const u64 left = lane.limit - cursor;
      step.lane = &lane;
      step.input = reads_input(lane) ? call_.input + input_offset(call_, lane.owner) + cursor : 0;
      step.output = stores_output(lane) ? call_.output + output_offset(call_, lane.owner) + cursor : 0;
      step.bytes = left < lane.chunk_bytes ? left : lane.chunk_bytes;
      step.source_count = sums ? lane.sources : !step.input;
      step.target_count = lane.targets;
      step.combines = sums;
      if (!sums && step.output == step.input) step.output = 0;
      step.ending = ending_of(call_, lane.role == kRoot, member_.size, lane.shift);
      lane.cursor = next;
    }
    Warp::sync();
  }

  // One fence publishes the step's writes to all targets and retires its reads from all sources.
  P2PTREE_INLINE void signal(const Lane& lane) const {
    Link* links = at<Link>(lane.links);
    const u32 count = lane.sources + lane.targets;
    if (Warp::rank() < count) Warp::release_fence();
    for (u32 i = Warp::rank(); i < count; i += Warp::kSize) {
      RingEnd& ring = *at<RingEnd>(links[i].ring);
      if (in_use(links[i])) Warp::store_relaxed(at<u64>(ring.signal), ++ring.signalled);
    }
  }

  // A GPU's host may look only after that rank has come. One that has posted to the host lies behind a dead link.
  P2PTREE_INLINE void name_absent_rank() const {
    if (!absent_) return;
    Status* own = at<Status>(member_.status);
    const Post& post = (own - member_.rank)[absent_ - 1].posts[call_.number & 1];
    const bool has_come = is_post_of({{Warp::load_post(&post.words[0]), Warp::load_post(&post.words[1])}}, call_.number);
    Warp::store_relaxed(has_come ? &own->awaited : &own->absent, absent_);
  }

  P2PTREE_INLINE void name_stalled_link() const {
    for (u32 l = 0; l < lane_count_; ++l) {
      const Lane& lane = lanes_[l];
      if (lane.cursor >= lane.limit) continue;
      Link* links = at<Link>(lane.links);
      for (u32 i = Warp::rank(); i < lane.sources + lane.targets; i += Warp::kSize)
        if (in_use(links[i]) && !link_ready(links[i], i < lane.sources))
          Warp::store_relaxed(&at<Status>(member_.status)->awaited, at<RingEnd>(links[i].ring)->peer + 1);
    }
  }

  Member& member_;
  const Call& call_;
  Lane* lanes_;
  u32 lane_count_;
  u32 unfinished_;
  u32 turn_ = 0, absent_ = 0;
  bool agreed_ = false;
};

}  // namespace p2ptree
