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

  // How many a stage holds, for a tile of SIDE rows in pieces of PIECE, none of which crosses a multiple of 128.
  template <int SIDE, int PIECE>
  static constexpr int STAGED = !STEPPED ? 0 : SHARED ? SIDE / PIECE : SIDE;

  __device__ __forceinline__ const float* address(int row, int step) const {
    return base + unsigned(at_most(row, rows - 1)) / (SHARED ? 128 : 1) * row_stride + step * step_stride;
  }

  // A warp starts to copy those of a step.
  template <int SIDE, int PIECE>
  __device__ __forceinline__ void stage(float* to, int first, int step) const {
#pragma unroll 1
    for (int i = threadIdx.x % WARP; i < STAGED<SIDE, PIECE>; i += WARP)
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to + i)),
                   "l"(address(first + i * (SHARED ? PIECE : 1), step))
                   : "memory");
  }

  // A step's scale, for the row `within` the piece that begins at row `first` of the tile. A 1 compiles to nothing.
  template <int PIECE>
  __device__ __forceinline__ float of_step(const float* staged, int first, int within) const {
    return STEPPED ? staged[SHARED ? first / PIECE : first + within] : 1;
  }

  // And that of the sum over all steps, where `first` counts from the operand's start.
  __device__ __forceinline__ float of_sum(int first, int within) const {
    return STEPPED ? 1 : __ldg(address(SHARED ? first : first + within, 0));
  }

  __device__ __forceinline__ void prefetch(int first, int count) const {
    const int row = threadIdx.x % WARPGROUP * 32;
    if (!STEPPED && row < count) asm volatile("prefetch.global.L1 [%0];" ::"l"(address(first + row, 0)));
  }
};

// A kernel argument. Scales that change along K travel through the ring with their tiles, loaded by a warp of their
// own. A consumer that loaded them would leave the tensor cores idle at each miss.
template <typename OfM, typename OfN>
struct Promoted {
  static constexpr int OF_M = OfM::template STAGED<MMA_M, 64>, STAGED = OF_M + OfN::template STAGED<MMA_N, WGMMA_N>;
  OfM of_m;
  OfN of_n;

  __device__ __forceinline__ void stage(float* to, const Work& work, int step, Barrier& full) const {
    of_m.template stage<MMA_M, 64>(to, work.m.start, step);
    of_n.template stage<MMA_N, WGMMA_N>(to + OF_M, work.n.start, step);
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&full)) : "memory");
  }
};

// In its place, for operands with no scales.
struct Unscaled {
  static constexpr int STAGED = 0;
  int unused;
};

// In the place of the scales of one operand.
struct Ones {
  int unused;

  template <int, int>
  static constexpr int STAGED = 0;
  template <int, int>
  __device__ __forceinline__ void stage(float*, int, int) const {}
  template <int>
  __device__ __forceinline__ float of_step(const float*, int, int) const { return 1; }
  __device__ __forceinline__ float of_sum(int, int) const { return 1; }
  __device__ __forceinline__ void prefetch(int, int) const {}
};

template <typename OfM, typename OfN>
__device__ __forceinline__ void multiply(const Promoted<OfM, OfN>& scales, auto& sums, auto& shared, auto& cursor,
                                         const Work& work, int first_row, auto release_previous, auto on_issued) {
  constexpr int PARTS = sizeof(sums) / sizeof(sums[0]);
  constexpr int PIECES = MMA_N / WGMMA_N, OWN = WGMMA_N / 2;  // a thread's sums in each piece
  const auto row_of = [](int i) { return threadIdx.x / WARP % 4 * 16 + threadIdx.x % WARP / 4 + i / 2 % 2 * 8; };
  const auto col_of = [](int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; };
  const int top = work.m.start + first_row, left = work.n.start;
  scales.of_m.prefetch(top, 64 * PARTS);
  scales.of_n.prefetch(left, MMA_N);
  Product product[OWN] = {};
  int step = 0;
#pragma unroll 1
  do {
    const auto& stage = shared.stages[cursor.slot];
    const float* staged = shared.scales + cursor.slot * scales.STAGED;
    shared.full[cursor.slot].wait(cursor.lap);
    cursor.next();
#pragma unroll
    for (int turn = 0; turn < PARTS * PIECES; ++turn) {
      const int part = turn / PIECES, row = first_row + 64 * part, col = turn % PIECES * WGMMA_N;
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < TILE_K; k += 32) wgmma(product, stage.m.describe(row, k), stage.n.describe(col, k), k > 0);
      wgmma_commit();
      float rows[2], cols[OWN / 2];
#pragma unroll
      for (int i = 0; i < 2; ++i) rows[i] = scales.of_m.template of_step<64>(staged, row, row_of(2 * i));
#pragma unroll
      for (int i = 0; i < OWN / 2; ++i)
        cols[i] = scales.of_n.template of_step<WGMMA_N>(staged + scales.OF_M, col, col_of(i / 2 * 4 + i % 2));
      wgmma_finish(product);
      if (turn == PARTS * PIECES - 1) {
        if (scales.STAGED) __syncwarp();  // one lane releases the scales that all have read
        release_previous();
      }
#pragma unroll
      for (int i = 0; i < OWN; ++i) sums[part][col / 2 + i] += product[i] * (rows[i / 2 % 2] * cols[i / 4 * 2 + i % 2]);
    }
  } while (++step < work.steps);
  on_issued();

#pragma unroll
  for (int part = 0; part < PARTS; ++part)
#pragma unroll
    for (int i = 0; i < MMA_N / 2; ++i)
      sums[part][i] *= scales.of_m.of_sum(top + 64 * part, row_of(i)) *
                       scales.of_n.of_sum(left + i / OWN * WGMMA_N, col_of(i % OWN));
}
