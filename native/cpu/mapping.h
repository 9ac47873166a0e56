// Memory that processes share. Unlike Python's mmap, it holds no descriptor.
#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "../tables.h"

namespace p2ptree {

class Mapping {
 public:
  // With no descriptor it is still shared: after a fork, a write to private memory could move to a new page
  // and leave the GPU reading the old one.
  Mapping(int descriptor, u64 offset, u64 bytes) : reserved_bytes_(bytes + kHugePageBytes) {
    reserved_ = mmap(nullptr, reserved_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (reserved_ == MAP_FAILED) throw std::system_error(errno, std::generic_category());
    // A huge page can be mapped only where the address and the offset are aligned alike.
    memory_ = static_cast<char*>(reserved_) + (offset - reinterpret_cast<Address>(reserved_)) % kHugePageBytes;
    const int flags = MAP_SHARED | MAP_FIXED | (descriptor < 0 ? MAP_ANONYMOUS : 0);
    if (mmap(memory_, bytes, PROT_READ | PROT_WRITE, flags, descriptor, offset) != MAP_FAILED) return;
    const int error = errno;
    munmap(reserved_, reserved_bytes_);
    throw std::system_error(error, std::generic_category());
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(reserved_, reserved_bytes_); }

  Address address() const { return reinterpret_cast<Address>(memory_); }
  void give_back(u64 offset, u64 bytes) const { madvise(memory_ + offset, bytes, MADV_REMOVE); }

  // Backs a range with huge pages, which shared memory seldom gets unasked. False once the kernel
  // declines, as it does before Linux 6.1 or when memory is fragmented.
  bool use_huge_pages(u64 offset, u64 bytes) const {
    constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack
    const u64 first = offset + -(address() + offset) % kHugePageBytes;
    for (u64 page = first; page + kHugePageBytes <= offset + bytes; page += kHugePageBytes) {
      (void)*static_cast<volatile char*>(memory_ + page);  // the kernel passes over a page that is all hole
      if (madvise(memory_ + page, kHugePageBytes, kCollapse) && errno != EAGAIN) return false;
    }
    return true;
  }

 private:
  static constexpr u64 kHugePageBytes = 2 << 20;

  void* reserved_;
  const u64 reserved_bytes_;
  char* memory_;
};

}  // namespace p2ptree
