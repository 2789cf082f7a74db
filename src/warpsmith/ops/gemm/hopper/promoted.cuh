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
  static constexpr bool APPLY = OF_STEP == STEPPED;  // to each step, or else to the sum over all
  static constexpr bool DIFFER = !SHARED;            // from row to row

  // For the row `within` a piece that begins at `first` and crosses no multiple of 128.
  __device__ __forceinline__ const float* address(int first, int within, int step) const {
    const unsigned row = at_most(SHARED ? first : first + within, rows - 1);
    return base + row / (SHARED ? 128 : 1) * row_stride + step * step_stride;
  }

  __device__ __forceinline__ void prefetch(int first, int count) const {
    const int row = threadIdx.x % WARPGROUP * 32;
    if (!STEPPED && row < count) asm volatile("prefetch.global.L1 [%0];" ::"l"(address(first + row, 0, 0)));
  }
};

// In the place of scales that an operand lacks.
struct Ones {
  int unused;

  template <bool>
  static constexpr bool APPLY = false;
  static constexpr bool DIFFER = false;
  static constexpr int step_stride = 0;
  __device__ __forceinline__ const float* address(int, int, int) const { return nullptr; }
  __device__ __forceinline__ void prefetch(int, int) const {}
};

// A thread's scales of one operand, for PIECES of a tile in each of which it has ROWS rows. Those that do not apply are
// a constant 1, which compiles to nothing.
template <typename Scales, bool OF_STEP, int PIECES, int ROWS>
struct Factors {
  static constexpr bool APPLY = Scales::template APPLY<OF_STEP>;
  static constexpr int COUNT = APPLY && Scales::DIFFER ? ROWS : 1;
  const float* addresses[PIECES][COUNT];
  float values[PIECES][COUNT];

  // `within(i)` is the thread's i-th row in a piece.
  __device__ __forceinline__ Factors(const Scales& scales, int first, int piece_rows, int step, auto within) {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
      for (int i = 0; i < COUNT; ++i) addresses[piece][i] = scales.address(first + piece * piece_rows, within(i), step);
  }

  // Loads them, and moves on. An `__ldg` would be put in between the wgmmas, and hold them up. Scales usually lie in
  // order of step, so the next sector is asked for: a miss takes longer than the wgmmas do.
  __device__ __forceinline__ void load(int64_t step_stride) {
#pragma unroll
    for (int piece = 0; piece < PIECES && APPLY; ++piece)
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const float*& address = addresses[piece][i];
        asm volatile("ld.global.f32 %0, [%1];" : "=f"(values[piece][i]) : "l"(address) : "memory");
        if (OF_STEP) asm volatile("prefetch.global.L1 [%0 + 32];" ::"l"(address));
        address += step_stride;
      }
  }

  __device__ __forceinline__ float at(int piece, int i) const { return APPLY ? values[piece][i % COUNT] : 1; }
};

// A kernel argument.
template <typename OfM, typename OfN>
struct Promoted {
  OfM of_m;
  OfN of_n;

  // Those of a thread's sums, at one step or over all.
  template <bool OF_STEP>
  struct Both {
    Factors<OfM, OF_STEP, PARTS, 2> rows;
    Factors<OfN, OF_STEP, MMA_N / WGMMA_N, WGMMA_N / 4> cols;

    __device__ __forceinline__ float at(int part, int piece, int i) const {
      return rows.at(part, i / 2) * cols.at(piece, i / 4 * 2 + i % 2);
    }
  };

  template <bool OF_STEP>
  __device__ __forceinline__ Both<OF_STEP> find(int top, int left, int step) const {
    const int y = threadIdx.x / WARP % 4 * 16 + threadIdx.x % WARP / 4, x = threadIdx.x % 4 * 2;
    return {{of_m, top, 64, step, [=](int i) { return y + i * 8; }},
            {of_n, left, WGMMA_N, step, [=](int i) { return i / 2 * 8 + x + i % 2; }}};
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
  auto factors = scales.template find<true>(top, left, work.first_step);
  int step = work.first_step;
#pragma unroll 1
  do {
    factors.rows.load(scales.of_m.step_stride);  // they arrive while the first wgmmas run
    factors.cols.load(scales.of_n.step_stride);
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

  auto overall = scales.template find<false>(top, left, 0);
  overall.rows.load(0);
  overall.cols.load(0);
#pragma unroll
  for (int i = 0; i < PARTS * MMA_N / 2; ++i) {
    const int part = i / (MMA_N / 2), own = i % (MMA_N / 2);
    sums[part][own] *= overall.at(part, own / (WGMMA_N / 2), own % (WGMMA_N / 2));
  }
}

// In its place, for operands with no scales.
struct Unscaled {
  int unused;
};
