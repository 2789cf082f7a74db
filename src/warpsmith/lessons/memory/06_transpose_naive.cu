// Transpose: one thread for each element.
//
// Change:  none yet. A warp reads along a row of x, which is coalesced.
// Left:    so it writes down a column of the result: 32 sectors, with 4 useful bytes in each.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int WIDTH = 32, HEIGHT = 8;

constexpr Launch launch(int rows, int cols, Gpu) {
  return {.grid = {ceil_div(cols, WIDTH), ceil_div(rows, HEIGHT)}, .block = {WIDTH, HEIGHT}};
}

__global__ void transpose(const float* x, float* out, int rows, int cols) {
  const int row = blockIdx.y * HEIGHT + threadIdx.y, col = blockIdx.x * WIDTH + threadIdx.x;
  if (row < rows && col < cols) out[col * rows + row] = x[row * cols + col];
}
