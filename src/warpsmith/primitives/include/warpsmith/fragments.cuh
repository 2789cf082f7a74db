// What kernels on mma.sync are made of, from sm_75 on: tiles that come from global to shared memory, and 16 x 16 blocks
// of them in a warp's registers. Turing has no cp.async and a shallower mma, which the kernels need hardly know.
//
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-fragment-mma-16816-float
#pragma once

#include <warpsmith/swizzle.cuh>

namespace warpsmith {

// The other way to avoid bank conflicts: each row is 16 bytes longer than it need be. That wastes shared memory where
// the swizzle does not, but a lane then finds all its blocks at constant distances from one address.
template <Float16 T, int ROWS, int COLS>
struct alignas(16) PaddedTile {
  T elements[ROWS][COLS + 8];

  __device__ __forceinline__ T* at(unsigned row, unsigned col) { return &elements[row][col]; }
};

// For a value that all lanes have. The shuffle tells the compiler so, and it may then use the warp's uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / WARP); }

// Hides how a value was made. The compiler would otherwise keep a register for each constant that is later added to it,
// where the instruction could have held that constant.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

// The address in shared memory of (row + down, col + across), where `down` and `across` are constants.
// `down` is a multiple of 8, and `across` too, with no bit in common with `col`.
template <Float16 T, int ROWS, int COLS>
__device__ __forceinline__ uint32_t address_in(SwizzledTile<T, ROWS, COLS>& tile, unsigned row, unsigned col, int down,
                                               int across) {
  using Tile = SwizzledTile<T, ROWS, COLS>;
  constexpr int SPAN = Tile::SPREAD * 8;  // the swizzle repeats beyond it
  const uint32_t own =
      opaque(2 * COLS * row + (2 * col ^ row / Tile::ROWS_A_LINE % Tile::SPREAD * 16)) ^ 2 * (across % SPAN);
  return opaque(shared_address(&tile) + own) + 2 * (down * COLS + across / SPAN * SPAN);
}

template <Float16 T, int ROWS, int COLS>
__device__ __forceinline__ uint32_t address_in(PaddedTile<T, ROWS, COLS>& tile, unsigned row, unsigned col, int down,
                                               int across) {
  return opaque(shared_address(&tile) + opaque(2 * (row * (COLS + 8) + col))) + 2 * (down * (COLS + 8) + across);
}

template <typename T>
__device__ __forceinline__ T* in_shared(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// 16 bytes on their way from global to shared memory. They are there after `finish`, `cp_async_wait` and a barrier.
// On Turing they wait in registers, and `start` does not touch their place.
struct ChunkCopy {
  uint4 held;

  // Zeros arrive if it is not `inside`.
  __device__ __forceinline__ void start(uint32_t to, const void* from, bool inside) {
    if constexpr (SM_80) {
      asm volatile(
          "{ .reg .pred skip; setp.eq.b32 skip, %2, 0;"
          "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(to),
          "l"(from), "r"(int(inside))
          : "memory");
    } else {
      held = {};
      if (inside) held = __ldg(static_cast<const uint4*>(from));
    }
  }

  __device__ __forceinline__ void finish(uint32_t to) const {
    if constexpr (!SM_80) *in_shared<uint4>(to) = held;
  }
};

// The part of a tile that lies in its matrix.
struct Bounds {
  int rows, cols, first_row = 0;
};

// One thread's part in copying a tile. Up to eight neighbouring threads take a cache line of one row.
template <typename Tile, int THREADS>
struct TileCopy;

template <template <typename, int, int> typename Layout, Float16 T, int ROWS, int COLS, int THREADS>
struct TileCopy<Layout<T, ROWS, COLS>, THREADS> {
  using Tile = Layout<T, ROWS, COLS>;
  static constexpr int ACROSS = at_most(COLS & -COLS, 64), DOWN = THREADS * 8 / ACROSS;  // what one pass covers
  static constexpr int PASSES = ceil_div(ROWS, DOWN) * (COLS / ACROSS);
  ChunkCopy chunks[PASSES];

  // How far this thread's first chunk lies from the tile's first element.
  static __device__ __forceinline__ int offset(int pitch) { return row() * pitch + col(); }

  // `first` is that chunk. What lies outside the bounds is not read, and arrives as zeros. A kernel can
  // spread the instructions among its others by starting one `part` of `parts` at a time.
  __device__ __forceinline__ void start(Tile& tile, const T* first, int pitch, Bounds bounds, int part = 0,
                                        int parts = 1) {
    each_chunk(tile, [&](int pass, int down, int across, uint32_t to) {
      if (pass * parts / PASSES != part) return;
      const T* from = first;
      if (down) asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(from) : "r"(pitch), "r"(2 * down));
      const bool has_row = down >= bounds.first_row - row() && down < bounds.rows - row();
      chunks[pass].start(to, from + across, has_row && across < bounds.cols - col());
    });
  }

  __device__ __forceinline__ void finish(Tile& tile) const {
    each_chunk(tile, [&](int pass, int, int, uint32_t to) { chunks[pass].finish(to); });
  }

 private:
  static __device__ __forceinline__ int row() { return threadIdx.x / (ACROSS / 8); }
  static __device__ __forceinline__ int col() { return threadIdx.x % (ACROSS / 8) * 8; }

  static __device__ __forceinline__ void each_chunk(Tile& tile, auto action) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int down = pass / (COLS / ACROSS) * DOWN, across = pass % (COLS / ACROSS) * ACROSS;
      if (down + DOWN <= ROWS || row() < ROWS - down)
        action(pass, down, across, address_in(tile, row(), col(), down, across));
    }
  }
};

// A 16 x 16 block of an operand, spread over a warp. Its side is M for A and N for B, and its depth is K.
using Fragment = uint32_t[4];
enum class Operand { a, b };

// A 16 x 16 block of accumulators, as the results of two mma instructions side by side. A lane has two rows of it, and
// four elements of each.
struct Sums {
  float halves[2][4];

  __device__ __forceinline__ float& at(int row, int i) { return halves[i / 2][2 * row + i % 2]; }
  static __device__ __forceinline__ int row_of(int row) { return 8 * row + threadIdx.x % WARP / 4; }
  static __device__ __forceinline__ int col_of(int i) { return i / 2 * 8 + i % 2 + threadIdx.x % 4 * 2; }
};

// Reads the block at `first + side` and `depth`, of which only `first` may vary at run time. If ALONG_K, the tile has a
// row for each index of the side; if not, ldmatrix transposes it.
template <Operand OPERAND, bool ALONG_K>
__device__ __forceinline__ void read_fragment(Fragment& to, auto& tile, int first, int side, int depth) {
  // A's four 8 x 8 matrices go along the side first, and B's along K, which pairs the registers as mma takes them.
  const unsigned lane = threadIdx.x % WARP, inner = lane / 8 % 2 * 8, outer = lane / 16 * 8;
  const unsigned own_side = first + (OPERAND == Operand::a ? inner : outer);
  const unsigned own_depth = OPERAND == Operand::a ? outer : inner;
  const uint32_t address = ALONG_K ? address_in(tile, own_side + lane % 8, own_depth, side, depth)
                                   : address_in(tile, own_depth + lane % 8, own_side, depth, side);
  ldmatrix<!ALONG_K>(to, in_shared<void>(address));
}

// Writes an A operand where `read_fragment` would find it along K.
__device__ __forceinline__ void write_fragment(const Fragment& from, auto& tile, int first, int side, int depth) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    *in_shared<uint32_t>(
        address_in(tile, first + Sums::row_of(0), Sums::col_of(0), side + i % 2 * 8, depth + i / 2 * 8)) = from[i];
}

// Accumulators lie in the lanes as an A operand must, so a result can be multiplied again with no shuffle.
template <Float16 T>
__device__ __forceinline__ void round_to_fragment(Fragment& to, Sums& sums) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = pack<T>(sums.at(i % 2, i / 2 * 2), sums.at(i % 2, i / 2 * 2 + 1));
}

// sums[i][first + j] += a[i] @ b[j]. It goes back and forth along the rows of 16 x 8 results, so that each mma shares
// an operand with the last, and takes that from the reuse cache instead of the register file.
template <Float16 T, int DOWN, int WIDTH, int ACROSS>
__device__ __forceinline__ void multiply(Sums (&sums)[DOWN][WIDTH], const Fragment (&a)[DOWN],
                                         const Fragment (&b)[ACROSS], int first = 0) {
  static_assert(SM_80 || same<T, half>, "Turing's tensor cores take no bfloat16");
#pragma unroll
  for (int i = 0; i < DOWN; ++i)
#pragma unroll
    for (int turn = 0; turn < 2 * ACROSS; ++turn) {
      const int col = i % 2 ? 2 * ACROSS - 1 - turn : turn, j = col / 2, side = col % 2;
      mma<T>(sums[i][first + j].halves[side], a[i], b[j][2 * side], b[j][2 * side + 1]);
    }
}

// sums += a @ b, for one step of K, where b is the tile from `first_side` and at `depth`. It holds one block of b at a
// time.
template <Float16 T, bool ALONG_K, int DOWN, int ACROSS>
__device__ __forceinline__ void multiply_by_tile(Sums (&sums)[DOWN][ACROSS], const Fragment (&a)[DOWN], auto& tile,
                                                 int first_side, int depth) {
#pragma unroll
  for (int j = 0; j < ACROSS; ++j) {
    Fragment b[1];
    read_fragment<Operand::b, ALONG_K>(b[0], tile, 0, first_side + 16 * j, depth);
    multiply<T>(sums, a, b, j);
  }
}

}  // namespace warpsmith
