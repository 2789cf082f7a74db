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

// For code that only some GPUs can run. On the others it leaves nothing after it to assemble, so that one program can
// be compiled for them all. A `launch` that refuses those GPUs keeps this from being reached.
__device__ __forceinline__ void only_if(bool compiled) {
  if (compiled) return;
  __trap();
  __builtin_unreachable();
}

#ifdef __CUDA_ARCH__
constexpr bool SM_80 = __CUDA_ARCH__ >= 800, SM_90 = __CUDA_ARCH__ >= 900;
#else
constexpr bool SM_80 = true, SM_90 = true;
#endif
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
constexpr bool SM_90A = true;
#else
constexpr bool SM_90A = false;
#endif

}  // namespace warpsmith
