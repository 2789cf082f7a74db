// A tile in shared memory
//
// A transpose reads rows and writes columns, so one of the two cannot coalesce, whichever way the threads are laid.
// Shared memory has no sectors. So a block can read a square tile by rows, and then write the tile's columns as rows
// of the result. Both of its accesses to global memory then run along rows.
//
// Task:  pass each tile through shared memory, so that the stores coalesce too.
// Limit: at most 768 global load sectors
// Limit: at most 768 global store sectors
// Read:  docs/learn/memory.md
// If:    "nan, and" A thread has read a place in the tile that nothing wrote. Without __shared__, each thread has a
//        tile of its own.
// If:    "Wrong:" The tile is written by rows, so it must be read by columns. And in `out`, `top` and `left` change
//        places.
// Hint:  Store to tile[down][across], wait for the block, and read tile[across][down]. That value belongs in row
//        left + down and column top + across of the result.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int TILE = 32;

// x has `rows` rows of `cols`, and out has `cols` rows of `rows`. Both are multiples of TILE.
__global__ void transpose(const float* x, float* out, int rows, int cols) {
  const int top = blockIdx.y * TILE, left = blockIdx.x * TILE;
  const int down = threadIdx.y, across = threadIdx.x;
#if SOLUTION
  __shared__ float tile[TILE][TILE];
  tile[down][across] = x[(top + down) * cols + left + across];
  __syncthreads();  // a thread now reads what others wrote
  out[(left + down) * rows + top + across] = tile[across][down];
#else
  const float value = x[(top + down) * cols + left + across];
  out[(left + across) * rows + top + down] = value;  // TODO: each lane writes to a different row.
#endif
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
