// A tile of 16-bit elements in shared memory, laid out so that ldmatrix reads it with no bank conflict.
#pragma once

#include <warpsmith/ptx.cuh>

namespace warpsmith {

// ldmatrix reads the same 16-byte chunk of 8 rows at once. In a plain layout those lie in the same banks.
// Here the chunk's number is XORed with the row's, which spreads them over all 32 and wastes no memory.
template <Float16 T, int ROWS, int COLS>
struct alignas(128) SwizzledTile {
  static constexpr int CHUNKS = COLS / 8;                      // in a row
  static constexpr int SPREAD = at_most(CHUNKS & -CHUNKS, 8);  // 8 chunks cover the banks,
  static constexpr int ROWS_A_LINE = 8 / SPREAD;               // and short rows share them
  T elements[ROWS * COLS];

  // The chunk that begins at (row, col). `col` is a multiple of 8.
  __device__ __forceinline__ T* at(unsigned row, unsigned col) {
    return elements + row * COLS + (col ^ (row / ROWS_A_LINE % SPREAD * 8));
  }

  // All THREADS of the block start to copy it from a row-major matrix, with zeros beyond the edges.
  template <int THREADS>
  __device__ __forceinline__ void fetch(const T* matrix, int rows, int cols, int top, int left) {
    constexpr int ROWS_A_PASS = THREADS / CHUNKS;
    static_assert(THREADS % CHUNKS == 0 && ROWS % ROWS_A_PASS == 0);
    const int row = threadIdx.x / CHUNKS, col = threadIdx.x % CHUNKS * 8;
    const T* from = matrix + (top + row) * cols + left + col;
#pragma unroll
    for (int down = 0; down < ROWS; down += ROWS_A_PASS)
      cp_async(at(row + down, col), from + down * cols, top + row + down < rows && left + col < cols);
  }
};

}  // namespace warpsmith
