// One thread for each element of C.
//
// Change:  none yet. C = alpha * A @ B + beta * C, where A is M x K, B is K x N, and all are row-major.
// Left:    the 32 threads of a warp take 32 different rows, so each load of A touches 32 places in memory.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int TILE = 32;

constexpr Launch launch(int m, int n, int k, Gpu) {
  return {.grid = {ceil_div(n, TILE), ceil_div(m, TILE)}, .block = {TILE, TILE}};
}

__global__ void gemm(const float* a, const float* b, float* c, int m, int n, int k, float alpha, float beta) {
  const int row = blockIdx.y * TILE + threadIdx.x;
  const int col = blockIdx.x * TILE + threadIdx.y;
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
