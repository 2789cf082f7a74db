// The 16-bit floats. Arithmetic is done in float and rounded, which gives what a GPU gives.
#pragma once

#include "cuda_runtime.h"

namespace emulator {

template <float (*WIDEN)(uint16_t), uint16_t (*NARROW)(float)>
struct Short {
  uint16_t bits;

  Short() = default;
  Short(const Short&) = default;
  template <typename Number>
    requires requires(Number number) { static_cast<float>(number); }
  __forceinline__ Short(const Number& value) : bits(NARROW(static_cast<float>(value))) {}
  __forceinline__ operator float() const { return WIDEN(bits); }

  Short& operator=(const Short&) = default;
  // g++ would not trace the store in `c[i] = f()`. This takes that case, and leaves the type trivial to copy.
  template <typename Result>
    requires(__is_same(Result, Short))
  __forceinline__ Short& operator=(Result&& result) {
    bits = result.bits;
    return *this;
  }

#define EMULATOR_ARITHMETIC(op)                                                                             \
  template <typename Other>                                                                                 \
    requires(__is_same(Other, Short))                                                                       \
  __forceinline__ Short operator op(const Other& other) const { return float(*this) op float(other); }      \
  __forceinline__ Short& operator op##=(const Short& other) { return *this = *this op other; }
  EMULATOR_ARITHMETIC(+)
  EMULATOR_ARITHMETIC(-)
  EMULATOR_ARITHMETIC(*)
  EMULATOR_ARITHMETIC(/)
#undef EMULATOR_ARITHMETIC
};

}  // namespace emulator

using __half = emulator::Short<emulator::from_half, emulator::to_half>;
using half = __half;
EMULATOR_PAIR(half2, half)
using __half2 = half2;

__forceinline__ float __half2float(const half& x) { return x; }
inline half __float2half(float x) { return x; }
inline half __float2half_rn(float x) { return x; }
inline half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline half2 __float22half2_rn(float2 pair) { return {pair.x, pair.y}; }
inline float2 __half22float2(half2 pair) { return {pair.x, pair.y}; }

template <typename T>
__forceinline__ T __hadd(const T& a, const T& b) {
  return a + b;
}
template <typename T>
__forceinline__ T __hmul(const T& a, const T& b) {
  return a * b;
}
template <typename T>
__forceinline__ T __hfma(const T& a, const T& b, const T& c) {
  return double(float(a)) * float(b) + float(c);
}
