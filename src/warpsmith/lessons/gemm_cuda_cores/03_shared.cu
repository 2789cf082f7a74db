// Tiles in shared memory: the block loads each element once, and all its threads use it.
//
// Bottleneck: every thread of a row loaded the same elements of A, and every thread of a column those of B.
// Change:     walk along K a tile at a time. Each thread loads one element of each tile, and reads 2 * TILE.
// Left:       still two loads for every multiply-add, though now from shared memory.
#include <warpsmith/vector.cuh>
using namespace warpsmith;

constexpr int TILE = 32;  // tune: 16, 32

constexpr Launch launch(int m, int n, int k, Gpu) {
  return {.grid = {ceil_div(n, TILE), ceil_div(m, TILE)}, .block = {TILE, TILE}};
}

__global__ void gemm(const float* a, const float* b, float* c, int m, int n, int k, float alpha, float beta) {
  __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
  const int y = threadIdx.y, x = threadIdx.x;
  const int row = blockIdx.y * TILE + y, col = blockIdx.x * TILE + x;

  // No thread returns early: one with no element of C still loads for the others, and must reach the barriers.
  float sum = 0;
  for (int depth = 0; depth < k; depth += TILE) {
    a_tile[y][x] = row < m && depth + x < k ? a[row * k + depth + x] : 0;
    b_tile[y][x] = depth + y < k && col < n ? b[(depth + y) * n + col] : 0;
    __syncthreads();  // the tiles are whole before anyone reads them

    for (int i = 0; i < TILE; ++i) sum += a_tile[y][i] * b_tile[i][x];
    __syncthreads();  // everyone has read them before anyone replaces them
  }
  if (row < m && col < n) update<1>(&c[row * n + col], &sum, alpha, beta);
}
