// Each thread reads one float, `stride` floats after its neighbour's.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int THREADS = 256, LOADS = 8;

constexpr Launch launch(int count) { return {.grid = {count / (THREADS * LOADS)}, .block = {THREADS}}; }

__global__ void strided_read(const float* x, float* out, int stride) {
  float sum = 0;
  for (int i = 0; i < LOADS; ++i) sum += x[((blockIdx.x * LOADS + i) * THREADS + threadIdx.x) * stride];
  if (sum == 12345) out[0] = sum;  // which keeps the loads from being optimised away
}
