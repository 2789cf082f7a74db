// Combines one value from each thread of a warp or a block, and gives every thread the result.
#pragma once

#include <warpsmith/launch.cuh>

namespace warpsmith {

struct Sum {
  __device__ __forceinline__ float operator()(float one, float other) const { return one + other; }
};
struct Max {
  __device__ __forceinline__ float operator()(float one, float other) const { return fmaxf(one, other); }
};

// The value of the lane whose number differs from ours in the bits of `distance`. T is made of floats.
template <typename T>
__device__ __forceinline__ T exchange(T value, int distance) {
  float* parts = reinterpret_cast<float*>(&value);
#pragma unroll
  for (int i = 0; i < sizeof(T) / sizeof(float); ++i) parts[i] = __shfl_xor_sync(ALL_LANES, parts[i], distance);
  return value;
}

// A butterfly over each run of LANES lanes: five rounds for a warp, register to register.
template <int LANES = WARP, typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) value = combine(value, exchange(value, distance));
  return value;
}

// Each warp leaves its result in shared memory, and then every warp combines those.
// Two calls with the same types share that memory, so they need a barrier between them.
template <int THREADS, typename T, typename Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  constexpr int WARPS = THREADS / WARP;
  static_assert((WARPS & (WARPS - 1)) == 0, "the butterfly needs a power of two");
  __shared__ T of_warp[WARPS];
  value = warp_reduce(value, combine);
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();  // every warp's result is there
  value = of_warp[threadIdx.x % WARPS];
  return warp_reduce<WARPS>(value, combine);
}

}  // namespace warpsmith
