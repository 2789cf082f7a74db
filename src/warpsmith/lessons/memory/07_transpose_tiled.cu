// Transpose through a tile in shared memory, so that both the reads and the writes are coalesced.
//
// Bottleneck: each write touched 32 sectors.
// Change:     read a tile by rows, and write its columns as rows of the result. Only shared memory sees a column.
// Left:       all of a column of the tile lies in one bank, so a warp's read of it takes 32 turns.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int TILE = 64;  // tune: 32, 64
constexpr int HEIGHT = 8;  // of the block, so a thread has several loads in flight

constexpr Launch launch(int rows, int cols, Gpu) {
  return {.grid = {ceil_div(cols, TILE), ceil_div(rows, TILE)}, .block = {TILE, HEIGHT}};
}

__global__ void transpose(const float* x, float* out, int rows, int cols) {
  __shared__ float tile[TILE][TILE];
  const int top = blockIdx.y * TILE, left = blockIdx.x * TILE, across = threadIdx.x;
#pragma unroll
  for (int pass = 0; pass < TILE; pass += HEIGHT) {
    const int down = pass + threadIdx.y;
    if (top + down < rows && left + across < cols) tile[down][across] = x[(top + down) * cols + left + across];
  }
  __syncthreads();  // a thread now reads what others wrote
#pragma unroll
  for (int pass = 0; pass < TILE; pass += HEIGHT) {
    const int down = pass + threadIdx.y;
    if (left + down < cols && top + across < rows) out[(left + down) * rows + top + across] = tile[across][down];
  }
}
