// Zeroes the start of a workspace, for a kernel whose launch asks for that.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int THREADS = 256;

constexpr Launch launch(int count) { return {.grid = {ceil_div(count, THREADS)}, .block = {THREADS}}; }

__global__ void clear(int* words, int count) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < count) words[i] = 0;
}
