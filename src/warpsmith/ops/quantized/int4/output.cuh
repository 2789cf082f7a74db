// The work of a block of the 4-bit GEMMs, and their epilogue.
#pragma once

#include <warpsmith/activations.cuh>
#include <warpsmith/int4.cuh>

namespace warpsmith {

// A tile of the result, over one slice of K. Blocks that read the same weights are neighbours, and meet in L2.
template <int TILE_M, int TILE_N>
struct Work {
  int top, left, slice;

  __device__ __forceinline__ Work(int m, int n) {
    const unsigned rows = ceil_div(m, TILE_M), cols = ceil_div(n, TILE_N);
    top = blockIdx.x % rows * TILE_M;
    left = blockIdx.x / rows % cols * TILE_N;
    slice = blockIdx.x / rows / cols;
  }
};

// The weight is the tensor cores' A operand (swap-AB), so the accumulators hold the transpose of the result, and each
// of a block's TEAMS holds a part of the sum along K. Shared memory undoes both.
template <int TILE_M, int TILE_N, int TEAMS>
struct PartialSums {
  float sums[TEAMS][TILE_M][TILE_N + 4];  // the padding spreads a warp's stores over all the banks

  // A warp's accumulator for one strip. A lane has four sums for every 8 rows of the input.
  __device__ __forceinline__ void put(const float* acc, int team, int strip) {
    const int row = threadIdx.x % 4 * 2, col = strip * STRIP + threadIdx.x % WARP / 4 * 2;
#pragma unroll
    for (int j = 0; j < TILE_M / 8; ++j)
      for (int i = 0; i < 2; ++i)
        store(&sums[team][8 * j + row + i][col], Vector<float, 2>{acc[4 * j + i], acc[4 * j + i + 2]});
  }

  // THREADS threads add up the teams in a fixed order, and write the tile. `out` has an m x n matrix for each slice,
  // whose rows are `pitch` apart. Both n and the pitch are multiples of 4.
  template <int THREADS, Activation ACTIVATION, typename T, typename Out>
  __device__ __forceinline__ void write(Out* out, const T* bias, Work<TILE_M, TILE_N> work, int m, int n, int pitch,
                                        float alpha) const {
    constexpr int ACROSS = TILE_N / 4;
    const int col = threadIdx.x % ACROSS * 4, rows = at_most(m - work.top, TILE_M);
    if (work.left + col >= n) return;
    const Vector<T, 4> added = load_or_zero<4>(bias + work.left + col, bias);
    out += (int64_t(work.slice) * m + work.top) * pitch + work.left + col;
    for (int row = threadIdx.x % THREADS / ACROSS; row < rows; row += THREADS / ACROSS) {
      Vector<float, 4> total = load<4>(&sums[0][row][col]);
#pragma unroll
      for (int team = 1; team < TEAMS; ++team) {
        const Vector<float, 4> part = load<4>(&sums[team][row][col]);
        for (int i = 0; i < 4; ++i) total.at[i] += part.at[i];
      }
      Vector<Out, 4> results;
      for (int i = 0; i < 4; ++i) results.at[i] = Out(activate<ACTIVATION>(alpha * total.at[i] + float(added.at[i])));
      store(out + int64_t(row) * pitch, results);
    }
  }
};

}  // namespace warpsmith
