// A call as one process makes it, for all of its devices. Python knows it as `Call`.
#pragma once

#include <vector>

#include "tables.h"

namespace p2ptree {

constexpr int kHostMemory = -1;  // in place of a GPU

// Where one device's arrays lie.
struct Part {
  Address input, output;
  int gpu;
  u64 stream;
};

struct ProcessCall {
  Call common = {};  // with no number, timeout or addresses
  std::vector<Part> parts;
};

}  // namespace p2ptree
