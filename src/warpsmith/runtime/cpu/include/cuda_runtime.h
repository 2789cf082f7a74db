// The CUDA C++ language and its built-in functions, for g++. Every emulated file begins with this.
#pragma once

#include <assert.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "emulator.h"

#define __CUDA_ARCH__ 800
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one at a time, so they can share a static. The alignment marks it as shared, and puts a gap after it.
#define __shared__ static __attribute__((aligned(EMULATOR_SHARED_ALIGNMENT)))
char emulator_first_variable;  // which begins the section, so that no other is aligned like that by chance

#include "vector_types.h"

// Declared const, so that reading them is not traced.
extern "C" const emulator::Index threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

__forceinline__ void __syncthreads() { emulator::sync_block(); }
__forceinline__ int __syncthreads_count(int predicate) { return emulator::sync_block(predicate); }
__forceinline__ int __syncthreads_and(int predicate) { return emulator::sync_block(predicate, emulator::Vote::all); }
__forceinline__ int __syncthreads_or(int predicate) { return emulator::sync_block(predicate, emulator::Vote::any); }
__forceinline__ void __syncwarp(unsigned mask = ~0u) { emulator::gather(mask, nullptr, 0, nullptr); }
__forceinline__ void __threadfence() {}
__forceinline__ void __threadfence_block() {}
__forceinline__ void __trap() { emulator::trap("calls __trap"); }
__forceinline__ unsigned __activemask() { return emulator::live_lanes(); }

#undef assert
#define assert(test) ((test) ? void() : emulator::trap("fails assert(" #test ")"))

namespace emulator {
// `source` counts from the start of this lane's run of `width` lanes. A lane with none keeps its own value.
template <typename T>
__forceinline__ T shuffle(unsigned mask, T value, int source, int width) {
  T all[32];
  const unsigned present = gather(mask, &value, sizeof(T), all);
  if (source < 0 || source >= width) return value;
  source += lane() / width * width;
  if (!(present >> source & 1)) memset(&all[source], 0xff, sizeof(T));  // undefined on a GPU, and NaN here
  return all[source];
}
}  // namespace emulator

template <typename T>
__forceinline__ T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, source & (width - 1), width);
}
template <typename T>
__forceinline__ T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  return emulator::shuffle(mask, value, emulator::lane() % width ^ bits, width);
}
template <typename T>
__forceinline__ T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
  return emulator::shuffle(mask, value, emulator::lane() % width + distance, width);
}
template <typename T>
__forceinline__ T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  return emulator::shuffle(mask, value, emulator::lane() % width - distance, width);
}
__forceinline__ unsigned __ballot_sync(unsigned mask, int predicate) {
  int all[32];
  const unsigned present = emulator::gather(mask, &predicate, sizeof(int), all);
  unsigned votes = 0;
  for (int i = 0; i < 32; ++i) votes |= unsigned(present >> i & 1 && all[i]) << i;
  return votes;
}
__forceinline__ int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
__forceinline__ int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }

namespace emulator {
template <typename T, typename Change>
__attribute__((no_sanitize_thread)) T replace(T* address, Change change) {
  const T old = *address;
  *address = change(old);
  return old;
}
}  // namespace emulator

#define EMULATOR_ATOMIC(name, result, ...)                                \
  template <typename T, typename U>                                       \
  __forceinline__ T name(T* address, __VA_OPT__(U __VA_ARGS__, ) U value) { \
    emulator::atomic(address, sizeof(T));                                 \
    return emulator::replace(address, [=](T old) { return T(result); });  \
  }
EMULATOR_ATOMIC(atomicAdd, old + T(value))
EMULATOR_ATOMIC(atomicSub, old - T(value))
EMULATOR_ATOMIC(atomicExch, value)
EMULATOR_ATOMIC(atomicMax, old > T(value) ? old : T(value))
EMULATOR_ATOMIC(atomicMin, old < T(value) ? old : T(value))
EMULATOR_ATOMIC(atomicAnd, old & value)
EMULATOR_ATOMIC(atomicOr, old | value)
EMULATOR_ATOMIC(atomicCAS, old == T(expected) ? T(value) : old, expected)
#undef EMULATOR_ATOMIC

template <typename T>
__forceinline__ T __ldg(const T* address) {
  return *address;
}

// As fminf and fmaxf do, these pass over a NaN.
template <typename A, typename B>
constexpr auto min(A a, B b) {
  return a < b || b != b ? a : b;
}
template <typename A, typename B>
constexpr auto max(A a, B b) {
  return a > b || b != b ? a : b;
}

// The fast functions are as exact as the slow ones here. The C library already declares these names.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __fmaf_rn fmaf
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define rsqrtf(x) (1 / sqrtf(x))
inline float __fdividef(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
