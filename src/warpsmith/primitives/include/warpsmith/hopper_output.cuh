// Writes the results of the GEMMs that use wgmma: from registers to shared memory, and from there by TMA.
#pragma once

#include <warpsmith/swizzle.cuh>
#include <warpsmith/tma.cuh>
#include <warpsmith/vector.cuh>
#include <warpsmith/wgmma.cuh>

namespace warpsmith {

// A warp sends its 16 rows off in strips of 64 columns. It fills one strip while TMA reads the other.
template <Float16 T>
struct alignas(1024) Staging {
  SwizzledTile<T, 16, 64> strips[2];
};

template <Float16 T>
struct Output {
  const TensorMap<T, 16, 64>& map;
  const T* c;
  int m, n;
  float alpha, beta;
  Staging<T>& staging;  // this warp's own, so that no warp waits for another

  // c = alpha * sums + beta * c, for the warpgroup's 64 rows from `top`. It returns before TMA is done.
  template <int COUNT>
  __device__ __forceinline__ void write(float (&sums)[COUNT], int top, int left) const {
    const int lane = threadIdx.x % WARP;
    top += threadIdx.x / WARP % 4 * 16;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] *= alpha;
    if (beta != 0) add_c(sums, top + lane / 4, left + lane % 4 * 2);

#pragma unroll
    for (int i = 0; i < COUNT / 32; ++i) {
      auto& strip = staging.strips[i % 2];
      if (lane == 0) tma_store_wait<1>();
      __syncwarp();  // the store before last has left this strip
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* s = &sums[32 * i + 8 * j];
        stmatrix(strip.at(lane % 16, 16 * j + lane / 16 * 8),
                 {pack<T>(s[0], s[1]), pack<T>(s[2], s[3]), pack<T>(s[4], s[5]), pack<T>(s[6], s[7])});
      }
      fence_for_tma();
      __syncwarp();  // every lane has written and fenced
      if (lane == 0) tma_store(map, top, left + 64 * i, strip.elements);
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void finish() const { tma_store_wait<0>(); }

  template <int COUNT>
  __device__ __forceinline__ void add_c(float (&sums)[COUNT], int first_row, int first_col) const {
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
      const int row = first_row + i / 2 % 2 * 8, col = first_col + i / 4 * 8;
      const Vector<T, 2> old = load_or_zero<2>(&c[row * n + col], row < m && col < n);
      sums[i] += beta * float(old.at[0]);
      sums[i + 1] += beta * float(old.at[1]);
    }
  }
};

}  // namespace warpsmith
