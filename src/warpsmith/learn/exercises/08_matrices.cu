// Rows and columns
//
// Grids and blocks may have two or three dimensions: dim3(32, 8) is a block 32 threads wide and 8 high, and threadIdx,
// blockIdx and blockDim each have an x and a y. Memory has only one. A row-major matrix lies row after row, so the
// element at (row, col) is number row * cols + col.
//
// Task:  add bias[col] to each element of a matrix, with x for the columns and y for the rows.
// Read:  docs/learn/memory.md
// Hint:  col is blockIdx.x * blockDim.x + threadIdx.x, and row is the same with y. Both need a guard.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

__global__ void add_bias(const float* x, const float* bias, float* out, int rows, int cols) {
#if SOLUTION
  const int col = blockIdx.x * blockDim.x + threadIdx.x;
  const int row = blockIdx.y * blockDim.y + threadIdx.y;
  if (row < rows && col < cols) out[row * cols + col] = x[row * cols + col] + bias[col];
#else
  // TODO: find this thread's row and column, and write that element if the matrix has it.
#endif
}

void solve(const float* x, const float* bias, float* out, int rows, int cols) {
  const dim3 block(32, 8);
  const dim3 grid((cols + block.x - 1) / block.x, (rows + block.y - 1) / block.y);
  add_bias<<<grid, block>>>(x, bias, out, rows, cols);
}

int main() {
  const int rows = 21, cols = 75;
  const test::Input<float> x(rows * cols), bias(cols);
  const test::Output<float> out(rows * cols);
  solve(x, bias, out, rows, cols);
  test::expect("out", out, [&](int i) { return x.at(i) + bias.at(i % cols); });
  return test::passed();
}
