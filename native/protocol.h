// The state machine of a call, compiled by NVRTC for the GPU and by the C++ compiler for the CPU.
//
// An engine supplies two types.
//   Team    the threads that run the machine in step, a warp or one CPU thread, and their memory
//           operations. Thread i looks after links i, i + kSize, ... of every lane.
//   Mover   moves the data of the steps that it is given, in order, and decides how to wait.
//
// A step starts only when all of its sources have data and all of its targets have room. So no step
// blocks, and one worker can serve any number of lanes.
#pragma once

#include "tables.h"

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

P2PTREE_INLINE Post post_of(const Call& call) {
  const u64 stamp = call.number << 32;
  const u32 kind = call.collective << 12 | call.type << 16 | call.op << 20 | call.root << 24;
  const u64 size = call.bytes | call.label;
  return {{stamp | u32(size), stamp | kind | size >> 32}};
}

P2PTREE_INLINE bool is_post_of(const Post& post, u64 number) {
  return post.words[0] >> 32 == u32(number) && post.words[1] >> 32 == u32(number);
}

P2PTREE_INLINE Call call_of(const Post& post) {
  const u32 kind = u32(post.words[1]);
  Call call = {};
  call.collective = kind >> 12 & 15, call.type = kind >> 16 & 15, call.op = kind >> 20 & 15, call.root = kind >> 24;
  (call.collective == kAgreement ? call.label : call.bytes) = u64(kind & 0xfff) << 32 | u32(post.words[0]);
  return call;
}

// Tells every device what this call is.
template <class Team>
P2PTREE_INLINE void announce(const Member& member, const Call& call) {
  const Post post = post_of(call);
  for (u32 rank = Team::rank(); rank < member.size; rank += Team::kSize) {
    Post* boxes = rank == member.rank ? at<Status>(member.status)->posts
                                      : at<Post>(at<Peer>(member.peers)[rank].post_out);
    if (!boxes) continue;
    Team::store_post(&boxes[call.number & 1].words[0], post.words[0]);
    Team::store_post(&boxes[call.number & 1].words[1], post.words[1]);
  }
}

enum Verdict { kPending, kAgreed, kDisagreed };

// There is a verdict only once all have posted, so that every device can say who passed what.
template <class Team>
P2PTREE_INLINE Verdict compare_posts(const Member& member, const Call& call) {
  const Post mine = post_of(call);
  bool arrived = true, same = true;
  for (u32 rank = Team::rank(); rank < member.size && arrived; rank += Team::kSize) {
    if (rank == member.rank) continue;
    const Post& theirs = at<Post>(at<Peer>(member.peers)[rank].post_in)[call.number & 1];
    const u64 difference = (Team::load_post(&theirs.words[0]) ^ mine.words[0]) |
                           (Team::load_post(&theirs.words[1]) ^ mine.words[1]);
    arrived = difference >> 32 == 0;
    same &= difference == 0;
  }
  if (!Team::all(arrived)) return kPending;
  return Team::all(same) ? kAgreed : kDisagreed;
}

// Whether a wait that began at `since_ns` must end.
template <class Team>
P2PTREE_INLINE Outcome overdue(const Member& member, const Call& call, u64 since_ns) {
  const u64 abort_from = Team::load_relaxed(&at<Status>(member.status)->abort_from);
  if (abort_from && call.number >= abort_from) return kAborted;
  // Signed, because a GPU's clock can be set back.
  return (long long)(Team::now_ns() - since_ns) > (long long)call.timeout_ns ? kTimeout : kDone;
}

// Runs a worker's lanes for one call.
template <class Team>
class Worker {
 public:
  P2PTREE_INLINE Worker(Member& member, const Call& call, Lane* lanes, u32 lane_count)
      : member_(member), call_(call), lanes_(lanes), lane_count_(lane_count) {
    u32 working = 0;
    for (u32 i = Team::rank(); i < lane_count; i += Team::kSize) working += prepare(lanes[i]);
    unfinished_ = Team::sum(working);
    Team::sync();
  }

  P2PTREE_INLINE bool has_work() const { return unfinished_ != 0; }

  template <class Mover>
  P2PTREE_INLINE Outcome run(Mover& mover) {
    Outcome outcome = kDone;
    while (outcome == kDone && (unfinished_ || !agreed_ || mover.busy())) {
      if (!agreed_) {
        const Verdict verdict = compare_posts<Team>(member_, call_);
        if (verdict == kDisagreed) outcome = kMismatch;
        if (verdict == kAgreed) {
          agreed_ = true;
          mover.all_arrived();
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
    lane.chunks = 0;
    return lane.cursor < lane.limit;
  }

  // Polling is relaxed. The acquire that follows a success makes a source's data visible, or orders
  // a target's reads of the slot before our writes.
  P2PTREE_INLINE bool link_ready(Link& link, bool is_source) const {
    const u64 needed = link.begun + 1 - (is_source ? 0 : kSlots);
    if (link.seen >= needed) return true;
    if (Team::load_relaxed(at<u64>(link.watch)) < needed) return false;
    link.seen = Team::load_acquire(at<u64>(link.watch));
    return true;
  }

  P2PTREE_INLINE bool ready(Lane& lane) const {
    if (lane.cursor >= lane.limit) return false;
    if (!agreed_ && (lane.role != kUp || stores_output(lane))) return false;
    Link* links = at<Link>(lane.links);
    bool all = true;
    for (u32 i = Team::rank(); i < lane.sources + lane.targets && all; i += Team::kSize)
      all = !in_use(links[i]) || link_ready(links[i], i < lane.sources);
    return Team::all(all);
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
    for (u32 i = Team::rank(); i < lane.sources + lane.targets; i += Team::kSize) {
      Link& link = links[i];
      Address slot = 0;
      if (in_use(link)) {
        slot = link.ring + (link.restarts ? lane.chunks : link.begun) % kSlots * lane.slot_bytes;
        ++link.begun;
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
    Team::sync();  // all have read the lane before it advances
    if (Team::rank() == 0) {
      const u64 left = lane.limit - cursor;
      step.lane = &lane;
      step.input = reads_input(lane) ? call_.input + cursor : 0;
      step.output = stores_output(lane) ? call_.output + cursor : 0;
      step.bytes = left < lane.chunk_bytes ? left : lane.chunk_bytes;
      step.source_count = sums ? lane.sources : !step.input;
      step.target_count = lane.targets;
      step.combines = sums;
      step.ending = ending_of(call_, lane.role == kRoot, member_.size, lane.shift);
      lane.cursor = next;
      ++lane.chunks;
    }
    Team::sync();
  }

  // One fence publishes the step's writes to all targets and retires its reads from all sources.
  P2PTREE_INLINE void signal(const Lane& lane) const {
    Link* links = at<Link>(lane.links);
    const u32 count = lane.sources + lane.targets;
    if (Team::rank() < count) Team::release_fence();
    for (u32 i = Team::rank(); i < count; i += Team::kSize)
      if (in_use(links[i])) Team::store_released(at<u64>(links[i].signal), ++links[i].signalled);
  }

  // A GPU's host may look only after that rank has come.
  P2PTREE_INLINE void name_absent_rank() const {
    for (u32 rank = Team::rank(); rank < member_.size; rank += Team::kSize) {
      if (rank == member_.rank) continue;
      const Post& post = at<Post>(at<Peer>(member_.peers)[rank].post_in)[call_.number & 1];
      if (Team::load_post(&post.words[0]) >> 32 != u32(call_.number))
        Team::store_relaxed(&at<Status>(member_.status)->absent, rank + 1);
    }
  }

  P2PTREE_INLINE void name_stalled_link() const {
    for (u32 l = 0; l < lane_count_; ++l) {
      const Lane& lane = lanes_[l];
      if (lane.cursor >= lane.limit) continue;
      Link* links = at<Link>(lane.links);
      for (u32 i = Team::rank(); i < lane.sources + lane.targets; i += Team::kSize)
        if (in_use(links[i]) && !link_ready(links[i], i < lane.sources))
          Team::store_relaxed(&at<Status>(member_.status)->awaited, links[i].peer + 1);
    }
  }

  Member& member_;
  const Call& call_;
  Lane* lanes_;
  u32 lane_count_;
  u32 unfinished_;
  u32 turn_ = 0;
  bool agreed_ = false;
};

}  // namespace p2ptree
