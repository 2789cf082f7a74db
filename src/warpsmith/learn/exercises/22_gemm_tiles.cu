// Tiles that are used many times
//
// That kernel loads two floats for each multiplication, and the threads of a block load the same ones over and over.
// Instead, let the block walk along k in steps of TILE. At each step it copies a square of a and a square of b to
// shared memory, one element a thread. Each of those is then used TILE times for one load from global memory.
//
// Task:  multiply from tiles in shared memory. All three sizes are multiples of TILE.
// Limit: at most 1,000 global load requests
// Read:  docs/learn/cuda-cores.md
// Hint:  At each step, thread (y, x) copies a[row * k + step + x] and b[(step + y) * n + col] to place [y][x] of the
//        two tiles. The block needs one barrier before it reads the tiles, and another before it overwrites them.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int TILE = 16;

__global__ void gemm(const float* a, const float* b, float* c, int n, int k) {
  const int y = threadIdx.y, x = threadIdx.x;
  const int row = blockIdx.y * TILE + y, col = blockIdx.x * TILE + x;
  float sum = 0;
#if SOLUTION
  __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
  for (int step = 0; step < k; step += TILE) {
    a_tile[y][x] = a[row * k + step + x];
    b_tile[y][x] = b[(step + y) * n + col];
    __syncthreads();  // the tiles are full
    for (int i = 0; i < TILE; ++i) sum += a_tile[y][i] * b_tile[i][x];
    __syncthreads();  // all have read them
  }
#else
  for (int i = 0; i < k; ++i) sum += a[row * k + i] * b[i * n + col];  // TODO
#endif
  c[row * n + col] = sum;
}

void solve(const float* a, const float* b, float* c, int m, int n, int k) {
  gemm<<<dim3(n / TILE, m / TILE), dim3(TILE, TILE)>>>(a, b, c, n, k);
}

int main() {
  const int m = 32, n = 48, k = 80;
  const test::Input<float> a(m * k), b(k * n);
  const test::Output<float> c(m * n);
  solve(a, b, c, m, n, k);
  test::expect("c", c, test::product(a, b, n, k));
  return test::passed();
}
