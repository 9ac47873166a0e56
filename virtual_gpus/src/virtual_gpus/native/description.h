// The machine as the launcher describes it, and the page that all of its processes share.
#pragma once
#include <fcntl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <unordered_map>
#include <utility>

namespace vgpu {

constexpr int kMaxGpus = 128;

inline uint64_t now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000ull + time.tv_nsec;
}

// The description has one "name index... = value" a line. Null if it has no such line.
template <class... Index>
const std::string* fact(std::string name, Index... indices) {
  static const auto* facts = [] {
    auto* lines = new std::unordered_map<std::string, std::string>;
    const char* path = getenv("VIRTUAL_GPUS_MACHINE");
    std::ifstream file(path ? path : "");
    for (std::string line; getline(file, line);) {
      size_t split = line.find(" = ");
      lines->emplace(line.substr(0, split), line.substr(split + 3));
    }
    return lines;
  }();
  ((name += " " + std::to_string(indices)), ...);
  auto found = facts->find(name);
  return found == facts->end() ? nullptr : &found->second;
}

// A numeric fact, or 0 if it is absent.
template <class... Index>
int64_t number(const char* name, Index... indices) {
  const std::string* text = fact(name, indices...);
  return text ? std::stoll(*text) : 0;
}

// The GPU at a PCI address, whatever its case and the width of its domain, or -1.
inline int gpu_at(const char* bus_id) {
  unsigned domain = 0, bus, device;
  if (sscanf(bus_id, "%x:%x:%x", &domain, &bus, &device) != 3) {
    domain = 0;
    if (sscanf(bus_id, "%x:%x", &bus, &device) != 2) return -1;
  }
  const std::string* gpu = fact("gpu_at", domain, bus, device);
  return gpu ? std::stoi(*gpu) : -1;
}

struct alignas(64) SharedGpu {
  std::atomic<uint32_t> bell;  // A futex: it counts flag stores that this GPU's pollers may be waiting for.
  std::atomic<uint32_t> sleepers;
  std::atomic<uint64_t> last_busy_ns;  // Lets NVML in any process see that the GPU is under load.
};

// A process that cannot reach the launcher's page gets a private one: its pollers then wake by timeout.
inline SharedGpu& shared_gpu(int gpu) {
  static SharedGpu* page = [] {
    const char* path = getenv("VIRTUAL_GPUS_SHARED_PAGE");
    char target[64] = "";
    bool ours = path && readlink(path, target, sizeof target - 1) > 0 &&
                std::string(target).starts_with("/memfd:virtual-gpus-page");
    int file = ours ? open(path, O_RDWR | O_CLOEXEC) : -1;
    void* mapping = mmap(nullptr, kMaxGpus * sizeof(SharedGpu), PROT_READ | PROT_WRITE,
                         file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, 0);
    if (file >= 0) close(file);
    return static_cast<SharedGpu*>(mapping);
  }();
  return page[gpu];
}

}  // namespace vgpu
