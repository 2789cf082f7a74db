// What every kernel file starts from: how to say how it is launched, and the types that it computes with.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <cstdint>

namespace warpsmith {

using bfloat16 = __nv_bfloat16;

template <typename A, typename B>
constexpr bool same = false;
template <typename A>
constexpr bool same<A, A> = true;

template <typename T>
concept Float16 = same<T, half> || same<T, bfloat16>;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

struct Gpu {
  int arch;    // 90 is sm_90
  int sms;     // how many multiprocessors it has
  int shared;  // the most bytes of shared memory that a block may have
};

struct Dim {
  int x = 1, y = 1, z = 1;
};

// A file's `launch` function returns one of these. Python reads that function too, so its body keeps to
// `const int name = ...;` and `if (...) return refuse("why");`, and then `return {.grid = ..., ...};`.
struct Launch {
  Dim grid = {}, block = {};
  int shared = 0;         // bytes of dynamic shared memory
  int64_t workspace = 0;  // bytes of global memory, for a parameter of that name
  int zeroed = 0;         // how many of those begin as zeros
  const char* refusal = nullptr;
};

constexpr Launch refuse(const char* reason) { return {.refusal = reason}; }

__host__ __device__ constexpr int ceil_div(int total, int part) { return (total + part - 1) / part; }
__host__ __device__ constexpr int at_most(int value, int limit) { return value < limit ? value : limit; }
__host__ __device__ constexpr int at_least(int value, int limit) { return value > limit ? value : limit; }

}  // namespace warpsmith
