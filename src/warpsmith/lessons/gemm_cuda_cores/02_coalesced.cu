// Coalesced loads: neighbouring threads read neighbouring addresses.
//
// Bottleneck: memory moves in sectors of 32 bytes, and a warp used 4 bytes from each of 32 sectors.
// Change:     swap x and y. A warp now shares one element of A, and reads 128 bytes of B in a row.
// Left:       two loads from global memory for every multiply-add.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int TILE = 32;

constexpr Launch launch(int m, int n, int k, Gpu) {
  return {.grid = {ceil_div(n, TILE), ceil_div(m, TILE)}, .block = {TILE, TILE}};
}

__global__ void gemm(const float* a, const float* b, float* c, int m, int n, int k, float alpha, float beta) {
  const int row = blockIdx.y * TILE + threadIdx.y;
  const int col = blockIdx.x * TILE + threadIdx.x;  // a warp is 32 threads with consecutive threadIdx.x
  if (row >= m || col >= n) return;  // the grid is rounded up, so some threads have no element

  float sum = 0;
  for (int i = 0; i < k; ++i) {
    const float from_a = a[row * k + i];
    const float from_b = b[i * n + col];
    sum += from_a * from_b;
  }
  // When beta is 0, C may hold NaN, and must not be read.
  c[row * n + col] = alpha * sum + (beta == 0 ? 0 : beta * c[row * n + col]);
}
