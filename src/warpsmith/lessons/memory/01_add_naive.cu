// Vector add: one thread for each element.
//
// Change:  none yet. It does one addition for 12 bytes moved, so only the speed of memory can matter.
// Left:    a thread has 8 bytes in flight, and a block lives for a single trip to memory.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int THREADS = 256;

constexpr Launch launch(int count, Gpu) { return {.grid = {ceil_div(count, THREADS)}, .block = {THREADS}}; }

__global__ void add(const float* x, const float* y, float* out, int count) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < count) out[i] = x[i] + y[i];
}
