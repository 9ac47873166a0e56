// The CPU engine of one rank among several processes, over shared memory.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "exchange.h"
#include "forest.h"
#include "store_trial.h"
#include "thread.h"

namespace p2ptree {

// Where a call's array lies in memory that all ranks have mapped. Segment 0 is private memory.
struct Location {
  u64 segment = 0, offset = 0;
  Address first_part = 0;
  u64 part_bytes = 0;
};

// Called every few milliseconds of a wait. It may set the abort word, or throw.
using Lookout = std::function<void()>;

class Rank {
 public:
  // `crowded` says that there are more ranks than cores.
  Rank(Address member, Address bell, Ladder ladder, std::vector<Forest> forests, Exchange exchange, bool crowded)
      : member_(*at<Member>(member)), bell_(*at<Bell>(bell)), ladder_(std::move(ladder)),
        forests_(std::move(forests)), exchange_(exchange), crowded_(crowded) {}

  // Once it has failed or thrown, no peer reaches the call's array.
  Outcome run(Call call, const Location& location, const Lookout& lookout);

  // After a mismatch, which all ranks see, empties the rings of what was pushed before it was known.
  Outcome recover(u64 timeout_ns, const Lookout& lookout);

  // A segment is one part for each rank, end to end. These three must not run at the same time.
  void add_segment(u64 segment, Address first_part, u64 part_bytes);
  void remove_segment(Address own_part) { segments_.erase(own_part); }
  Location locate(Address array, u64 bytes) const;

 private:
  Status& status_of(u32 rank) const;
  void post(Call& call);
  Outcome run_lanes(const Call& call, const Program* program, const Lookout& lookout);
  Outcome conclude(const Call& call, Outcome outcome);
  Outcome barrier(u64 timeout_ns, const Lookout& lookout);
  Outcome run_large(Call& call, u32 rung, const Location& location, const Lookout& lookout);
  Outcome run_one_shot(Call& call, const Forest& forest, const Lookout& lookout);
  bool all_in_segment(const Call& call, u64 segment) const;
  void run_in_place(const Call& call, const Forest& forest, const Location& location) const;

  Member& member_;
  Bell& bell_;
  const Ladder ladder_;
  const std::vector<Forest> forests_;
  Exchange exchange_;
  const bool crowded_;
  StoreTrial stores_;
  std::map<Address, Location> segments_;  // by the address of this rank's part
};

}  // namespace p2ptree
