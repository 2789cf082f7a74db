// A grid-stride loop: size the grid for the GPU, and let it walk the array.
//
// Bottleneck: a block had to be started for every 256 elements.
// Change:     launch only as many threads as the SMs hold. Any grid now gives the right result, even one thread.
// Left:       a thread still has only 8 bytes in flight.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int THREADS = 256;
constexpr int BLOCKS_AN_SM = 8;  // tune: 1, 2, 4, 8

constexpr Launch launch(int count, Gpu gpu) {
  return {.grid = {at_most(ceil_div(count, THREADS), BLOCKS_AN_SM * gpu.sms)}, .block = {THREADS}};
}

__global__ void add(const float* x, const float* y, float* out, int count) {
  for (int i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) out[i] = x[i] + y[i];
}
