// Writes the results of the GEMMs that use WMMA.
#pragma once

#include <mma.h>

#include <warpsmith/vector.cuh>

namespace warpsmith {

namespace wmma = nvcuda::wmma;

// c = alpha * sums + beta * c, for the 16x16 tile at (top, left). N must be a multiple of 4.
// WMMA does not say which lane holds which element, so they pass through shared memory: 16x16 for each warp.
template <typename T, typename Fragment>
__device__ __forceinline__ void update_tile(T* c, int m, int n, int top, int left, const Fragment& sums,
                                            float alpha, float beta, float (&staging)[16][16]) {
  wmma::store_matrix_sync(&staging[0][0], sums, 16, wmma::mem_row_major);
  __syncwarp();  // the whole tile is there
  const int lane = threadIdx.x % WARP, col = lane % 4 * 4;
  for (int row = lane / 4; row < 16; row += 8) {
    const Vector<float, 4> four = load<4>(&staging[row][col]);
    if (top + row < m && left + col < n) update<4>(&c[(top + row) * n + left + col], four.at, alpha, beta);
  }
  __syncwarp();  // and has been read, before the next one replaces it
}

}  // namespace warpsmith
