// Bank conflicts
//
// Shared memory is 32 banks, and its 4-byte words are dealt to them in turn: word w is in bank w % 32. A bank serves
// one word at a time. If the lanes of a warp want several words of one bank, they take turns, and each extra turn is a
// bank conflict. In a tile 32 floats wide, a whole column lies in one bank.
//
// Task:  remove the conflicts. A change to one line is enough. `warpsmith learn --html page.html` draws the banks.
// Limit: at most 0 bank conflicts
// Limit: at most 1,536 global sectors
// Read:  docs/learn/bank-conflicts.md
// Hint:  Make each row of the tile one float longer than it needs to be. Each row then starts one bank further on.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int TILE = 32;

__global__ void transpose(const float* x, float* out, int rows, int cols) {
#if SOLUTION
  __shared__ float tile[TILE][TILE + 1];
#else
  __shared__ float tile[TILE][TILE];
#endif
  const int top = blockIdx.y * TILE, left = blockIdx.x * TILE;
  const int down = threadIdx.y, across = threadIdx.x;
  tile[down][across] = x[(top + down) * cols + left + across];
  __syncthreads();  // a thread now reads what others wrote
  out[(left + down) * rows + top + across] = tile[across][down];
}

void solve(const float* x, float* out, int rows, int cols) {
  transpose<<<dim3(cols / TILE, rows / TILE), dim3(TILE, TILE)>>>(x, out, rows, cols);
}

int main() {
  const int rows = 64, cols = 96;
  const test::Input<float> x(rows * cols);
  const test::Output<float> out(rows * cols);
  solve(x, out, rows, cols);
  test::expect("out", out, [&](int i) { return x.at(i % rows * cols + i / rows); });
  return test::passed();
}
