// The main loop for fp8, whose accumulator keeps only about 13 bits, and for int8 with scales that change along K.
//
// Each step's product is promoted: CUDA cores scale it and add it in float32, while the other warpgroup has the tensor
// cores. The pieces of a tile take turns in the registers of one wgmma, which leaves room for a tile of 128 x 256.
#pragma once

#include "store.cuh"

// The scales of an operand's rows. SHARED: 128 rows have one between them. STEPPED: they change with each step of K.
template <bool SHARED, bool STEPPED>
struct Scales {
  const float* base;
  int64_t row_stride, step_stride;
  int rows;

  template <bool OF_STEP>
  static constexpr bool DIFFER = !SHARED && OF_STEP == STEPPED;  // from row to row

  __device__ __forceinline__ const float* address(int row, int step) const {
    return base + unsigned(at_most(row, rows - 1)) / (SHARED ? 128 : 1) * row_stride + step * step_stride;
  }

  // For the row `within` a piece that begins at `first` and crosses no multiple of 128. A 1 compiles to nothing.
  template <bool OF_STEP>
  __device__ __forceinline__ float at(int first, int within, int step) const {
    return OF_STEP == STEPPED ? __ldg(address(SHARED ? first : first + within, step)) : 1;
  }

  __device__ __forceinline__ void prefetch(int first, int count) const {
    const int row = threadIdx.x % WARPGROUP * 32;
    if (!STEPPED && row < count) asm volatile("prefetch.global.L1 [%0];" ::"l"(address(first + row, 0)));
  }
};

// In the place of scales that an operand lacks.
struct Ones {
  int unused;

  template <bool>
  static constexpr bool DIFFER = false;
  template <bool>
  __device__ __forceinline__ float at(int, int, int) const { return 1; }
  __device__ __forceinline__ void prefetch(int, int) const {}
};

// A kernel argument.
template <typename OfM, typename OfN>
struct Promoted {
  static constexpr int PIECES = MMA_N / WGMMA_N;
  OfM of_m;
  OfN of_n;

  // A thread's scales, of one step or of the sum over all.
  template <bool OF_STEP>
  struct Factors {
    static constexpr int ROWS = OfM::template DIFFER<OF_STEP> ? 2 : 1;
    static constexpr int COLS = OfN::template DIFFER<OF_STEP> ? WGMMA_N / 4 : 1;
    float rows[PARTS][ROWS], cols[PIECES][COLS];

    __device__ __forceinline__ float at(int part, int piece, int i) const {
      return rows[part][i / 2 % ROWS] * cols[piece][(i / 4 * 2 + i % 2) % COLS];
    }
  };

  template <bool OF_STEP>
  __device__ __forceinline__ Factors<OF_STEP> load(int top, int left, int step) const {
    const int y = threadIdx.x / WARP % 4 * 16 + threadIdx.x % WARP / 4, x = threadIdx.x % 4 * 2;
    Factors<OF_STEP> factors;
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
#pragma unroll
      for (int i = 0; i < factors.ROWS; ++i)
        factors.rows[part][i] = of_m.template at<OF_STEP>(top + part * 64, y + i * 8, step);
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
      for (int i = 0; i < factors.COLS; ++i)
        factors.cols[piece][i] = of_n.template at<OF_STEP>(left + piece * WGMMA_N, i / 2 * 8 + x + i % 2, step);
    return factors;
  }
};

template <typename OfM, typename OfN>
__device__ __forceinline__ void multiply(const Promoted<OfM, OfN>& scales, Accumulators& sums, auto& shared,
                                         auto& cursor, const Work& work, int first_row, auto release_previous,
                                         auto on_issued) {
  constexpr int PIECES = MMA_N / WGMMA_N;
  const int top = work.m.start + first_row, left = work.n.start, last = work.first_step + work.steps - 1;
  scales.of_m.prefetch(top, 64 * PARTS);
  scales.of_n.prefetch(left, MMA_N);
  Product product[WGMMA_N / 2] = {};
  auto next = scales.template load<true>(top, left, work.first_step);
  int step = work.first_step;
#pragma unroll 1
  do {
    const auto factors = next;  // loaded a step ahead, to hide the latency
    next = scales.template load<true>(top, left, at_most(step + 1, last));
    const auto& stage = shared.stages[cursor.slot];
    shared.full[cursor.slot].wait(cursor.lap);
    cursor.next();
#pragma unroll
    for (int turn = 0; turn < PARTS * PIECES; ++turn) {
      const int part = turn / PIECES, piece = turn % PIECES;
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < TILE_K; k += 32)
        wgmma(product, stage.m.describe(first_row + 64 * part, k), stage.n.describe(piece * WGMMA_N, k), k > 0);
      wgmma_commit();
      wgmma_finish(product);
      if (turn == PARTS * PIECES - 1) release_previous();
#pragma unroll
      for (int i = 0; i < WGMMA_N / 2; ++i)
        sums[part][piece * WGMMA_N / 2 + i] += product[i] * factors.at(part, piece, i);
    }
  } while (++step <= last);
  on_issued();

  const auto factors = scales.template load<false>(top, left, 0);
#pragma unroll
  for (int i = 0; i < PARTS * MMA_N / 2; ++i) {
    const int part = i / (MMA_N / 2), own = i % (MMA_N / 2);
    sums[part][own] *= factors.at(part, own / (WGMMA_N / 2), own % (WGMMA_N / 2));
  }
}

// In its place, for operands with no scales.
struct Unscaled {
  int unused;
};
