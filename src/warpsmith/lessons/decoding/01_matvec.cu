// The matrix-vector product: a chain of layers for one token, as a language model runs when it decodes.
//
// Bottleneck: each weight is used once, so no tile can save any traffic. The time is that of reading the weights.
// Change:     a warp has one row, and asks for all of it before it uses any, so that many loads are in flight.
// Left:       the bus idles at each layer's end, while the last blocks finish and the next kernel starts.
#include "chain.cuh"
using namespace warpsmith;

__global__ __launch_bounds__(THREADS) void layer(const half* weight, const half* x, half* y) {
  const int row = blockIdx.x * ROWS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
  Eight weights[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) weights[i] = load_eight(weight + row * WIDTH + (i * WARP + lane) * 8);

  float sum = 0;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) sum += dot(weights[i], load_eight(x + (i * WARP + lane) * 8));  // x is in a cache
  for (int distance = WARP / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffff, sum, distance);
  if (lane == 0) y[row] = activation(sum);
}

void launch(const half* weight, const half* x, half* y, bool) { layer<<<WIDTH / ROWS, THREADS>>>(weight, x, y); }

int main(int words, char** arguments) { return run_chain(words > 1 ? atoi(arguments[1]) : 2, launch); }
