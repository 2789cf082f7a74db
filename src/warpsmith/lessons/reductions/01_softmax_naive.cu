// Softmax: one thread for each row, in three passes.
//
// Change:  none yet. The row's maximum is subtracted first, since exp overflows a float beyond 88.
// Left:    the threads of a warp read 32 different rows, and there are too few threads to fill the GPU.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int THREADS = 64;

constexpr Launch launch(int rows, int cols, Gpu) { return {.grid = {ceil_div(rows, THREADS)}, .block = {THREADS}}; }

__global__ void softmax(const float* x, float* out, int rows, int cols) {
  const int row = blockIdx.x * THREADS + threadIdx.x;
  if (row >= rows) return;
  x += row * cols, out += row * cols;

  float largest = -FLT_MAX, sum = 0;
  for (int i = 0; i < cols; ++i) largest = fmaxf(largest, x[i]);
  for (int i = 0; i < cols; ++i) sum += __expf(x[i] - largest);
  for (int i = 0; i < cols; ++i) out[i] = __expf(x[i] - largest) / sum;
}
