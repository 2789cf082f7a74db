// The main loops for 8-bit operands, which have scales.
//
// fp8's accumulator keeps only about 13 bits, and scales may change along K. So each step's product is promoted: CUDA
// cores scale it and add it in float32, while the other warpgroup has the tensor cores. The pieces of a tile take turns
// in the registers of one wgmma, which leaves room for a tile of 128 x 256.
#pragma once

#include "scales.cuh"

// Kernel arguments, which choose the main loop.
struct Unscaled {
  int unused;
};

template <typename OfM, typename OfN>
struct Promoted {
  OfM of_m;
  OfN of_n;

  __device__ __forceinline__ void prefetch(int top, int left) const {
    of_m.prefetch(top, 64 * PARTS);
    of_n.prefetch(left, MMA_N);
  }

  // Each lane arrives at `full` when its copies have landed.
  __device__ __forceinline__ void stage(float* to, const Work& work, int step, Barrier& full) const {
    of_m.stage(to, work.m.start, MMA_M, step);
    of_n.stage(to + MMA_M, work.n.start, MMA_N, step);
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&full)) : "memory");
  }

  // Applies the scales that hold for all of K.
  __device__ __forceinline__ void scale(auto& sums, int top, int left) const {
#pragma unroll
    for (int i = 0; i < MMA_N / 2; i += 2) {
      const float2 cols = of_n.of_sums(left + i / 64 * 128, col_of(i % 64));
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        const float row = of_m.of_sum(top + 64 * part, row_of(i));
        sums[part][i] *= row * cols.x, sums[part][i + 1] *= row * cols.y;
      }
    }
  }
};

template <typename OfM, typename OfN>
struct Exact : Promoted<OfM, OfN> {};

template <typename OfM, typename OfN>
__device__ __forceinline__ void multiply(const Promoted<OfM, OfN>& scales, auto& sums, auto& shared, auto& cursor,
                                         const Work& work, int first_row, auto release_previous, auto, auto on_issued) {
  constexpr int PIECES = MMA_N / WGMMA_N, OWN = WGMMA_N / 2;  // a thread's sums in each piece
  const int top = work.m.start + first_row, left = work.n.start;
  auto rows = step_scales<true>(scales.of_m, work, first_row);
  auto cols = step_scales<false>(scales.of_n, work, 0);
  scales.prefetch(top, left);

  // wgmma leaves shared memory slow to answer, so a step is received during the one before.
  const auto receive = [&](unsigned step) {
    shared.full[cursor.slot].wait(cursor.lap);
    rows.move_to(step, shared.scales[cursor.slot]);
    cols.move_to(step, shared.scales[cursor.slot]);
  };
  Product product[OWN] = {};
  int step = 0;
  receive(0);
#pragma unroll 1
  do {
    const auto& stage = shared.stages[cursor.slot];
    cursor.next();
    ++step;
#pragma unroll
    for (int turn = 0; turn < PARTS * PIECES; ++turn) {
      const int part = turn / PIECES, piece = turn % PIECES, row = first_row + 64 * part, col = piece * WGMMA_N;
      const bool is_last = turn == PARTS * PIECES - 1;
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < TILE_K; k += 32) wgmma(product, stage.m.describe(row, k), stage.n.describe(col, k), k > 0);
      wgmma_commit();
      const auto of_rows = rows.of(part);
      const auto of_cols = cols.of(piece);
      if (is_last && step < work.steps) receive(step);
      wgmma_finish(product);
      if (is_last && STAGED_SCALES) __syncwarp();  // one lane releases the scales that all have read
      if (is_last) release_previous();
#pragma unroll
      for (int i = 0; i < OWN; ++i) sums[part][col / 2 + i] += product[i] * (of_rows.of(i) * of_cols.of(i));
    }
  } while (step < work.steps);
  on_issued();
  scales.scale(sums, top, left);
}

// int8 whose scales hold for all of K. Integers lose nothing, so this is the dense main loop. With no scales the result
// is in int32, and the sums only carry its bits.
template <Scale SCALE, typename OfN>
__device__ __forceinline__ void multiply(const Exact<Scales<SCALE, false>, OfN>& scales, auto& sums, auto& shared,
                                         auto& cursor, const Work& work, int first_row, auto... callbacks) {
  const int top = work.m.start + first_row, left = work.n.start;
  scales.prefetch(top, left);
  int products[PARTS][MMA_N / 2] = {};
  multiply(Unscaled{}, products, shared, cursor, work, first_row, callbacks...);
#pragma unroll
  for (int part = 0; part < PARTS; ++part)
#pragma unroll
    for (int i = 0; i < MMA_N / 2; ++i)
      sums[part][i] = SCALE == Scale::none ? __int_as_float(products[part][i]) : float(products[part][i]);
  if (SCALE != Scale::none) scales.scale(sums, top, left);
}
