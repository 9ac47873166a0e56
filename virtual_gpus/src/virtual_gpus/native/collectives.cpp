// Block barriers and warp collectives. As on a GPU, a barrier counts whole warps: the live lanes of
// a warp meet first, and then the warp arrives.
#include "grid.h"

using namespace vgpu;

namespace {

// What a thread can wait for in its warp. Lanes meet only if they wait for the same thing.
enum : u32 { kExchange, kWarpBarrier, kBarrierArrive = 16, kBarrierSync = 32, kBarrierId = 15 };

template <class Visit>
void for_each_bit(u32 bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctz(bits));
}

void open_if_complete(Block& block, Barrier& barrier) {
  u32 expected_warps = barrier.expected_threads ? barrier.expected_threads / 32 : block.live_warps;
  if (!barrier.arrived_warps || barrier.arrived_warps < expected_warps) return;
  for_each_bit(barrier.waiting_warps, [&](int index) {
    Warp& warp = block.warps[index];
    for_each_bit(warp.live, [&](int lane) {
      Thread& thread = warp.lanes[lane];
      thread.votes = barrier.votes;
      if (race::enabled) race::acquire(*thread.identity, barrier.order);
      thread.worker->ready.push_back(&thread);
    });
  });
  barrier = {};
}

void arrive(Thread& last, Warp& warp, u32 ballot) {
  Barrier& barrier = last.block->barriers[last.collective & kBarrierId];
  if (race::enabled)
    for_each_bit(warp.live, [&](int lane) { race::release(*warp.lanes[lane].identity, barrier.order); });
  barrier.expected_threads = last.source_lane;
  barrier.arrived_warps++;
  barrier.votes.yes += __builtin_popcount(ballot);
  barrier.votes.all += __builtin_popcount(warp.live);
  if (last.collective & kBarrierSync) barrier.waiting_warps |= 1u << last.warpid;
  open_if_complete(*last.block, barrier);
}

void order_lanes(Warp& warp, u32 lanes) {
  auto order = std::make_unique<race::Token>();
  for_each_bit(lanes, [&](int lane) { race::release(*warp.lanes[lane].identity, *order); });
  for_each_bit(lanes, [&](int lane) { race::acquire(*warp.lanes[lane].identity, *order); });
}

// Completes the collective that the thread waits at, if all its live lanes are there.
void meet(Thread& thread, Warp& warp) {
  u32 lanes = thread.mask & warp.live, ballot = 0;
  if ((warp.waiting & lanes) != lanes) return;
  bool same = true;
  for_each_bit(lanes, [&](int lane) {
    const Thread& other = warp.lanes[lane];
    same &= other.collective == thread.collective && other.mask == thread.mask;
    ballot |= u32(other.value != 0) << lane;
  });
  if (!same) return;
  warp.waiting &= ~lanes;
  if (thread.collective >= kBarrierArrive) arrive(thread, warp, ballot);
  if (thread.collective & kBarrierSync) return;
  if (thread.collective == kWarpBarrier && race::enabled) order_lanes(warp, lanes);
  for_each_bit(lanes, [&](int lane) {
    Thread& member = warp.lanes[lane];
    u32 source = member.source_lane % 32;
    member.exchanged = {lanes >> source & 1 ? warp.lanes[source].value : u32(kPoison), ballot, lanes};
    thread.worker->ready.push_back(&member);
  });
}

// A barrier passes its thread count in place of a source lane.
Thread& wait_in_warp(PtxThread* caller, u32 collective, u32 mask, u32 value, u32 source_lane) {
  auto& thread = *static_cast<Thread*>(caller);
  if (!(mask >> thread.laneid & 1)) fault(thread, cudaErrorIllegalInstruction, "its lane is not in the mask");
  thread.collective = collective;
  thread.mask = mask;
  thread.value = value;
  thread.source_lane = source_lane;
  Warp& warp = thread.block->warps[thread.warpid];
  warp.waiting |= 1u << thread.laneid;
  meet(thread, warp);
  suspend(thread);
  return thread;
}

}  // namespace

void vgpu::leave_collectives(Thread& thread) {
  Block& block = *thread.block;
  Warp& warp = block.warps[thread.warpid];
  warp.live &= ~(1u << thread.laneid);
  for_each_bit(warp.waiting, [&](int lane) {
    if (warp.waiting >> lane & 1) meet(warp.lanes[lane], warp);
  });
  if (warp.live) return;
  block.live_warps--;
  for (Barrier& barrier : block.barriers) open_if_complete(block, barrier);
}

PtxVotes ptx_barrier(PtxThread* caller, u32 id, u32 count, u32 waits, u32 vote) {
  if (id > kBarrierId || count % 32)
    fault(*static_cast<Thread*>(caller), cudaErrorIllegalInstruction,
          "a barrier needs a number below 16 and a count of whole warps");
  return wait_in_warp(caller, (waits ? kBarrierSync : kBarrierArrive) | id, ~0u, vote, count).votes;
}

void ptx_warp_barrier(PtxThread* caller, u32 mask) { wait_in_warp(caller, kWarpBarrier, mask, 0, 0); }

PtxExchange ptx_exchange(PtxThread* caller, u32 mask, u32 value, u32 source_lane) {
  return wait_in_warp(caller, kExchange, mask, value, source_lane).exchanged;
}
