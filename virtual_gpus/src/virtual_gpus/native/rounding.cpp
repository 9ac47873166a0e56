// The floating-point operations of kernels that C has no operator for.
#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>

#include "kernel_abi.h"

namespace {

template <class Float>
double compute(int operation, long double a, double b, double c) {
  volatile long double wide = a;  // Volatile keeps the arithmetic between the changes of rounding mode.
  volatile Float x = wide, y = b, z = c, result = x;
  if (operation == '+') result = x + y;
  if (operation == '*') result = x * y;
  if (operation == '/') result = x / y;
  if (operation == 'f') result = std::fma(Float(x), Float(y), Float(z));
  if (operation == 's') result = std::sqrt(Float(x));
  return result;
}

}  // namespace

double ptx_rounded(int operation, int is_double, int rounding, long double a, double b, double c) {
  constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  fesetround(kModes[rounding]);
  double result = is_double ? compute<double>(operation, a, b, c) : compute<float>(operation, a, b, c);
  fesetround(FE_TONEAREST);
  return result;
}

u16 ptx_narrow(double value, int fraction_bits, int rounding) {
  if (value != value) return 0x7fff;
  u64 bits = std::bit_cast<u64>(value);
  u32 sign = bits >> 63 << 15, infinity = 0x7fff >> fraction_bits << fraction_bits;
  if (value == 0 || std::isinf(value)) return sign | (value == 0 ? 0 : infinity);

  int bias = (1 << (14 - fraction_bits)) - 1, exponent = int(bits >> 52 & 0x7ff) - 1023 + bias;
  int dropped_bits = std::min(52 - fraction_bits + std::max(1 - exponent, 0), 62);
  u64 significand = (bits & ((1ul << 52) - 1)) | 1ul << 52;
  u64 kept = significand >> dropped_bits, dropped = significand - (kept << dropped_bits);
  u64 half = 1ul << (dropped_bits - 1);
  bool outward = rounding == (sign ? PTX_DOWN : PTX_UP);
  kept += rounding == PTX_NEAREST ? dropped > half || (dropped == half && kept & 1) : outward && dropped;
  // The leading 1 of a normal number adds one to the exponent field, as does a carry from rounding.
  u64 magnitude = (u64(std::max(exponent - 1, 0)) << fraction_bits) + kept;
  return sign | std::min<u64>(magnitude, rounding == PTX_NEAREST || outward ? infinity : infinity - 1);
}

float ptx_widen_f16(u16 bits) {
  u32 exponent = bits >> 10 & 31, fraction = bits & 1023;
  u32 wide_exponent = exponent == 31 ? 255 : exponent + 127 - 15;
  float magnitude = exponent ? std::bit_cast<float>(wide_exponent << 23 | fraction << 13) : fraction * 0x1p-24f;
  return bits >> 15 ? -magnitude : magnitude;
}
