// The scales of 8-bit operands, and the two ways in which those that change along K reach a thread.
//
// - Through the ring, with their tiles (STAGED_SCALES). This suits a small tile, whose ring is so long that a
//   consumer's miss would queue behind many loads. It also suits a scale for each column, since a thread then needs
//   too many to load them ahead.
// - From memory, by the consumers' own loads. Any other tile is faster that way.
#pragma once

#include "store.cuh"

enum class Scale {
  none,
  by_row,
  by_pair,   // by row, and so laid out that two neighbours make one load
  by_block,  // 128 rows have one between them
};

// A kernel argument: the scales of an operand's rows. If STEPPED, they change with each step of K.
template <Scale SCALE, bool STEPPED>
struct Scales {
  static constexpr bool IS_STEPPED = STEPPED;
  static constexpr int SHARERS = SCALE == Scale::by_block ? 128 : 1;  // the rows that have one scale
  const float* base;
  int64_t row_stride, step_stride;
  int rows;

  // For the row `within` a piece that begins at row `first`, and crosses no multiple of 128.
  __device__ __forceinline__ const float* address(int first, int within, int step) const {
    const unsigned row = at_most(SHARERS > 1 ? first : first + within, rows - 1);
    return base + row / SHARERS * row_stride + step * step_stride;
  }

  // The scales of the sum over all steps, for that row and the next. A 1 compiles to nothing.
  __device__ __forceinline__ float2 of_sums(int first, int within) const {
    if (STEPPED || SCALE == Scale::none) return {1, 1};
    if (SCALE == Scale::by_pair)
      return __ldg(reinterpret_cast<const float2*>(base + at_most(first + within, rows - 2)));
    return {__ldg(address(first, within, 0)), __ldg(address(first, within + 1, 0))};
  }

  __device__ __forceinline__ float of_sum(int first, int within) const {
    return STEPPED || SCALE == Scale::none ? 1 : __ldg(address(first, within, 0));
  }

  __device__ __forceinline__ void prefetch(int first, int count) const {
    const int row = threadIdx.x % WARPGROUP * 32;
    if (!STEPPED && SCALE != Scale::none && row < count)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(address(first + row, 0, 0)));
  }

  // A warp starts to copy a step's scales to shared memory, for the `count` rows of a tile.
  __device__ __forceinline__ void stage(float* to, int first, int count, int step) const {
    const int scales = STEPPED ? ceil_div(count, SHARERS) : 0;
#pragma unroll
    for (int done = 0; done < scales; done += WARP)
      if (const int i = done + threadIdx.x % WARP; i < scales)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to + i)),
                     "l"(address(first + i * SHARERS, 0, step))
                     : "memory");
  }
};

// A thread's scales in one step, for a piece of the tile that one wgmma computes: for its rows if OF_M, or its columns.
template <bool OF_M, typename Operand>
struct PieceScales {
  static constexpr int SIDE = OF_M ? 64 : WGMMA_N;
  static constexpr int COUNT = !Operand::IS_STEPPED ? 0 : Operand::SHARERS > 1 ? 1 : OF_M ? 2 : SIDE / 4;
  float values[COUNT + 1];

  // The place in the piece that value i is for.
  __device__ __forceinline__ static int within(int i) { return OF_M ? row_of(2 * i) : col_of(i / 2 * 4 + i % 2); }

  // For the thread's sum i.
  __device__ __forceinline__ float of(int i) const {
    return !COUNT ? 1 : values[COUNT == 1 ? 0 : OF_M ? i / 2 % 2 : i / 4 * 2 + i % 2];
  }
};

// The two ways. Each serves a warpgroup's pieces, which begin at `first` in the tile, in one step after another.
template <bool OF_M, typename Operand>
struct FromRing {
  using Piece = PieceScales<OF_M, Operand>;
  const int first;
  const float* staged;

  __device__ __forceinline__ void move_to(int, const float* stage) { staged = stage + (OF_M ? 0 : MMA_M); }

  __device__ __forceinline__ Piece of(int piece) const {
    Piece found;
    const unsigned start = first + piece * Piece::SIDE;
#pragma unroll
    for (int i = 0; i < Piece::COUNT; ++i)
      found.values[i] = staged[Operand::SHARERS > 1 ? start / Operand::SHARERS : start + Piece::within(i)];
    return found;
  }
};

// Loads share the path to shared memory with wgmma, and each row's scales lie in another cache line. But four lanes
// need the same row. So they load it for four steps at once, four steps ahead, and hand each other the one that is due.
template <bool OF_M, typename Operand>
struct FromMemory {
  using Piece = PieceScales<OF_M, Operand>;
  static constexpr int PIECES = OF_M ? PARTS : MMA_N / WGMMA_N;
  static_assert(Piece::COUNT <= 2, "neighbouring lanes have different columns");
  const Operand& scales;
  const Work& work;
  const int first;
  Piece due[PIECES], held[PIECES], coming[PIECES];

  __device__ __forceinline__ FromMemory(const Operand& scales, const Work& work, int first)
      : scales(scales), work(work), first(first) {
    request(0);
  }

  __device__ __forceinline__ static void for_each(auto visit) {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
      for (int i = 0; i < Piece::COUNT; ++i) visit(piece, i);
  }

  __device__ __forceinline__ void request(int step) {
    const int start = (OF_M ? work.m.start : work.n.start) + first;
    const int own = work.first_step + at_most(step + threadIdx.x % 4, work.steps - 1);
    for_each([&](int piece, int i) {
      coming[piece].values[i] = __ldg(scales.address(start + piece * Piece::SIDE, Piece::within(i), own));
    });
  }

  __device__ __forceinline__ void move_to(int step, const float*) {
    if (Piece::COUNT && step % 4 == 0) {
      for_each([&](int piece, int i) { held[piece].values[i] = coming[piece].values[i]; });
      request(step + 4);
    }
    const int lane = threadIdx.x % WARP & ~3 | step % 4;
    for_each([&](int piece, int i) { due[piece].values[i] = __shfl_sync(ALL_LANES, held[piece].values[i], lane); });
  }

  __device__ __forceinline__ Piece of(int piece) const { return due[piece]; }
};

template <bool OF_M, typename Operand>
__device__ __forceinline__ auto step_scales(const Operand& scales, const Work& work, int first) {
  if constexpr (STAGED_SCALES) return FromRing<OF_M, Operand>{first};
  else return FromMemory<OF_M, Operand>(scales, work, first);
}
