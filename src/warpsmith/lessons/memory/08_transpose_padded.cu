// Transpose through a padded tile, with no bank conflict.
//
// Bottleneck: a word's bank is its index modulo 32, and the words of a column were a multiple of 32 apart.
// Change:     one more float in each row. A column now steps through all 32 banks.
// Left:       little. Memory is a bit slower on short runs in many rows than on a copy's long ones.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int TILE = 64;  // tune: 32, 64
constexpr int HEIGHT = 8;  // of the block, so a thread has several loads in flight

constexpr Launch launch(int rows, int cols, Gpu) {
  return {.grid = {ceil_div(cols, TILE), ceil_div(rows, TILE)}, .block = {TILE, HEIGHT}};
}

__global__ void transpose(const float* x, float* out, int rows, int cols) {
  __shared__ float tile[TILE][TILE + 1];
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
