// Tiles in registers
//
// Shared memory is now the limit, with two reads for each multiplication. The same cure works again, one level down.
// Give a thread a 4 x 4 piece of c, in registers. For each place along k it reads 4 values of a and 4 of b, and
// multiplies every one by every other. This outer product makes 16 multiplications of 8 reads.
//
// Task:  write the outer product. sums[r][s] belongs to row y + r * SIDE and column x + s * SIDE of the block's tile.
// Limit: at most 4,500 shared load requests
// Limit: at most 300 global load requests
// Read:  docs/learn/cuda-cores.md
// If:    "Wrong:" For each i, every sum gets one product: sums[r][s] gets that of its row of a_tile and its column of
//        b_tile.
// Hint:  Read a_tile[y + r * SIDE][i] for each r, and b_tile[i][x + s * SIDE] for each s, into two small arrays. Then
//        loop over r and s.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int SIDE = 16, OWN = 4;  // a block has SIDE x SIDE threads, and each has OWN x OWN sums
constexpr int TILE = SIDE * OWN;

__global__ void gemm(const float* a, const float* b, float* c, int n, int k) {
  __shared__ float a_tile[TILE][SIDE], b_tile[SIDE][TILE];
  const int y = threadIdx.y, x = threadIdx.x, top = blockIdx.y * TILE, left = blockIdx.x * TILE;
  float sums[OWN][OWN] = {};
  for (int step = 0; step < k; step += SIDE) {
    for (int r = 0; r < OWN; ++r) {
      a_tile[y + r * SIDE][x] = a[(top + y + r * SIDE) * k + step + x];
      b_tile[y][x + r * SIDE] = b[(step + y) * n + left + x + r * SIDE];
    }
    __syncthreads();  // the tiles are full
    for (int i = 0; i < SIDE; ++i) {
#if SOLUTION
      float from_a[OWN], from_b[OWN];
      for (int r = 0; r < OWN; ++r) from_a[r] = a_tile[y + r * SIDE][i];
      for (int s = 0; s < OWN; ++s) from_b[s] = b_tile[i][x + s * SIDE];
      for (int r = 0; r < OWN; ++r)
        for (int s = 0; s < OWN; ++s) sums[r][s] += from_a[r] * from_b[s];
#else
      // TODO: add what column i of a_tile and row i of b_tile give to each of the 16 sums.
#endif
    }
    __syncthreads();  // all have read them
  }
  for (int r = 0; r < OWN; ++r)
    for (int s = 0; s < OWN; ++s) c[(top + y + r * SIDE) * n + left + x + s * SIDE] = sums[r][s];
}

// m and n are multiples of TILE, and k of SIDE.
void solve(const float* a, const float* b, float* c, int m, int n, int k) {
  gemm<<<dim3(n / TILE, m / TILE), dim3(SIDE, SIDE)>>>(a, b, c, n, k);
}

int main() {
  const int m = 64, n = 128, k = 32;
  const test::Input<float> a(m * k), b(k * n);
  const test::Output<float> c(m * n);
  solve(a, b, c, m, n, k);
  test::expect("c", c, test::product(a, b, n, k));
  return test::passed();
}
