// Device and pinned memory.
//
// A device address is a reservation that faults if the host touches it. The bytes live in a second
// mapping, XORed with the poison byte, so that fresh memory reads as poison without being touched.
#pragma once
#include <map>
#include <memory>
#include <mutex>

#include "devices.h"

namespace vgpu {

constexpr uint64_t kPoison = 0xCDCDCDCDCDCDCDCD;

struct Allocation {
  enum Kind { kDevice, kImported, kPinned, kRegistered };
  Kind kind;
  int owner;  // A GPU, or kHost.
  uintptr_t address = 0;
  size_t size = 0;
  char* bytes = nullptr;
  int file = -1;
  uint64_t inode = 0;  // Identifies a device allocation across processes.
  int importer = -1;   // The GPU that opened the IPC handle,
  int opens = 0;       // and how many times.

  Allocation(Kind kind, int owner) : kind(kind), owner(owner) {}
  ~Allocation();
  uint64_t xor_mask() const { return owner == kHost ? 0 : kPoison; }
  bool reachable_from(int gpu) const;
  char* bytes_seen_from(int gpu);  // A private copy, if that GPU's window on this memory is a mirror.

 private:
  std::mutex mirrors_mutex_;
  std::map<int, char*> mirrors_;
};

// Grows whenever an address stops being valid, which tells running kernels to look theirs up again.
extern std::atomic<uint64_t> mapping_epoch;

std::shared_ptr<Allocation> find_allocation(uintptr_t address);

// Device memory that is not counted against the GPU. Null if the host has none to give.
std::shared_ptr<Allocation> allocate(int gpu, size_t size);
void release(const Allocation& allocation);

}  // namespace vgpu
