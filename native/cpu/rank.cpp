#include "rank.h"

#include <sys/mman.h>

#include <cstring>

#include "combine.h"
#include "waiter.h"

namespace p2ptree {
namespace {

// Moves each step as it is given.
class Mover : public Waiter {
 public:
  Mover(Member& member, const Call& call, Bell& bell, bool crowded, const Lookout& lookout, StoreTrial& stores)
      : Waiter(member, call, bell, crowded, lookout), call_(call), bell_(bell), stores_(stores) {
    step_.lane = nullptr;
  }

  bool busy() const { return busy_; }
  bool has_room() const { return !busy_; }
  Step& next() { return step_; }
  const Step& await_oldest() { return busy_ = false, step_; }
  void signalled() { reset(), bell_.ring(); }

  void start() {
    const char* sources[kMaxDevices];
    u8 shifts[kMaxDevices];
    char* targets[kMaxDevices];
    u32 source_count = 0, target_count = 0;
    if (step_.input) sources[0] = at<char>(step_.input), shifts[source_count++] = 0;
    for (u32 s = 0; s < step_.source_count; ++s) {
      shifts[source_count] = step_.combines ? step_.shifts[s] : 0;
      sources[source_count++] = at<char>(step_.sources[s]);
    }
    for (u32 t = 0; t < step_.target_count; ++t) {
      char* slot = at<char>(step_.targets[t]);
      if (slot && !(target_count && slot == targets[target_count - 1])) targets[target_count++] = slot;
    }
    const u32 slots = target_count;
    if (step_.output) targets[target_count++] = at<char>(step_.output);
    const u8* scaling = travels_scaled(call_) ? shifts : nullptr;
    stores_.step(step_.bytes, [&](bool streams) {
      combine(call_, {sources, scaling, source_count, targets, target_count, step_.ending, streams ? slots : 0},
              step_.bytes);
    });
    busy_ = true;
  }

 private:
  const Call& call_;
  Bell& bell_;
  StoreTrial& stores_;
  Step step_;
  bool busy_ = false;
};

constexpr u64 kPrivatePieceBytes = 64 << 20;

// A peer can be stopped between any check and its next load or store, so no flag keeps it off a shared
// array. Instead the owner moves to private pages at the same addresses, and leaves it the old ones.
void make_private(Address array, u64 bytes) {
  const u64 page = sysconf(_SC_PAGESIZE), end = (array + bytes + page - 1) / page * page;
  // In pieces, to need little memory, and each moved in whole, since its first and last pages hold other data.
  for (Address begin = array / page * page; begin < end; begin += kPrivatePieceBytes) {
    const u64 length = std::min(kPrivatePieceBytes, end - begin);
    void* copy = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) throw std::bad_alloc();
    std::memcpy(copy, at<char>(begin), length);
    if (mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, at<char>(begin)) == MAP_FAILED) throw std::bad_alloc();
  }
}

}  // namespace

// On the CPU a rank's posts are read from its Status, which begins with them.
Status& Rank::status_of(u32 rank) const { return *at<Status>(at<Peer>(member_.peers)[rank].post_in); }

void Rank::post(Call& call) {
  call.number = ++member_.calls;
  announce<Thread>(member_, call);
  bell_.ring();
}

// With no program, this only waits for agreement.
Outcome Rank::run_lanes(const Call& call, const Program* program, const Lookout& lookout) {
  Mover mover(member_, call, bell_, crowded_, lookout, stores_);
  Lane* lanes = program ? at<Lane>(program->lanes) : nullptr;
  return Worker<Thread>(member_, call, lanes, program ? at<u64>(program->first_lanes)[1] : 0).run(mover);
}

// A call that ends in a mismatch has finished too: the rank owes its peers nothing more for it.
Outcome Rank::conclude(const Call& call, Outcome outcome) {
  if (outcome <= kMismatch) Thread::store_relaxed(&status_of(member_.rank).finished, call.number);
  return outcome;
}

Outcome Rank::barrier(u64 timeout_ns, const Lookout& lookout) {
  Call call = {};
  call.collective = kAgreement, call.timeout_ns = timeout_ns;
  post(call);
  return conclude(call, run_lanes(call, nullptr, lookout));
}

// A rank leaves its input where all can read it, and its post is the only flag.
Outcome Rank::run_one_shot(Call& call, const Forest& forest, const Lookout& lookout) {
  const u64 buffer = ((member_.calls + 1) & 1) * member_.shot_bytes;
  const Peer* peers = at<Peer>(member_.peers);
  if (gives(call, member_.rank))
    std::memcpy(at<char>(peers[member_.rank].shot_in + buffer), at<char>(call.input), call.bytes);
  post(call);
  const Outcome outcome = run_lanes(call, nullptr, lookout);
  if (outcome != kDone || !call.output) return outcome;

  Arrays arrays;
  arrays.size = member_.size;
  for (u32 rank = 0; rank < arrays.size; ++rank) {
    const bool own = rank == member_.rank;
    arrays.inputs[rank] = at<char>(own ? call.input : peers[rank].shot_in + buffer);
    arrays.outputs[rank] = own ? at<char>(call.output) : nullptr;
  }
  forest.run(call, arrays, 0, call.bytes);
  return kDone;
}

bool Rank::all_in_segment(const Call& call, u64 segment) const {
  for (u32 rank = 0; rank < member_.size; ++rank)
    if (status_of(rank).locations[call.number & 1][0] != segment) return false;
  return true;
}

void Rank::run_in_place(const Call& call, const Forest& forest, const Location& location) const {
  Arrays arrays;
  arrays.size = member_.size;
  for (u32 rank = 0; rank < arrays.size; ++rank) {
    const u64 offset = status_of(rank).locations[call.number & 1][1];
    char* array = at<char>(location.first_part + rank * location.part_bytes + offset);
    arrays.inputs[rank] = array;
    arrays.outputs[rank] = writes_in_place(call, rank) ? array : nullptr;
  }
  forest.run(call, arrays, part_offset(call.bytes, member_.rank, member_.size),
             part_offset(call.bytes, member_.rank + 1, member_.size));
}

Outcome Rank::run(Call call, const Location& location, const Lookout& lookout) {
  const u32 rung = ladder_.rung_for(call.bytes);
  if (call.bytes && member_.programs[rung].order) return conclude(call, run_one_shot(call, forests_[rung], lookout));
  Outcome outcome;
  try {
    outcome = run_large(call, rung, location, lookout);
  } catch (const std::exception&) {
    if (location.segment) make_private(call.input, call.bytes);
    throw;
  }
  if (location.segment && outcome > kMismatch) make_private(call.input, call.bytes);
  return outcome;
}

Outcome Rank::run_large(Call& call, u32 rung, const Location& location, const Lookout& lookout) {
  u64* posted_location = status_of(member_.rank).locations[(member_.calls + 1) & 1];
  posted_location[0] = location.segment, posted_location[1] = location.offset;
  const bool exchanges = call.bytes && call.collective == kAllReduce && !location.segment;
  if (exchanges) exchange_.prime(call);
  post(call);
  // These need every rank's array to lie alike. Otherwise the lanes take arrays wherever they are.
  if (!call.bytes || location.segment || exchanges) {
    const Outcome outcome = run_lanes(call, nullptr, lookout);
    if (!call.bytes || outcome != kDone) return conclude(call, outcome);
    if (all_in_segment(call, location.segment)) {
      if (exchanges) {
        Waiter waiter(member_, call, bell_, crowded_, lookout);
        return conclude(call, exchange_.run(call, forests_[rung], waiter, bell_));
      }
      run_in_place(call, forests_[rung], location);
      conclude(call, kDone);
      return barrier(call.timeout_ns, lookout);
    }
  }
  return conclude(call, run_lanes(call, &member_.programs[rung], lookout));
}

// After the first barrier nobody is pushing, and before the second nobody starts again.
Outcome Rank::recover(u64 timeout_ns, const Lookout& lookout) {
  if (const Outcome outcome = barrier(timeout_ns, lookout)) return outcome;
  for (const Program& program : member_.programs) {
    for (u64 l = 0; program.lanes && l < at<u64>(program.first_lanes)[1]; ++l) {
      const Lane& lane = at<Lane>(program.lanes)[l];
      for (u64 s = 0; s < lane.sources; ++s) {
        Link& link = at<Link>(lane.links)[s];
        const u64 filled = Thread::load_acquire(at<u64>(link.watch));
        if (filled <= link.begun) continue;
        link.begun = link.signalled = link.seen = filled;
        Thread::store_released(at<u64>(link.signal), filled);
      }
    }
  }
  return barrier(timeout_ns, lookout);
}

void Rank::add_segment(u64 segment, Address first_part, u64 part_bytes) {
  segments_[first_part + member_.rank * part_bytes] = {segment, 0, first_part, part_bytes};
}

Location Rank::locate(Address array, u64 bytes) const {
  auto after = segments_.upper_bound(array);
  if (after == segments_.begin()) return {};
  auto [part, location] = *--after;
  location.offset = array - part;
  return location.offset + bytes <= location.part_bytes ? location : Location{};
}

}  // namespace p2ptree
