// A copy by `warps` warps on each SM, whose threads each have FLOATS floats in flight.
#include <warpsmith/vector.cuh>
using namespace warpsmith;

constexpr int THREADS = 128;

constexpr Launch launch(int warps, Gpu gpu) { return {.grid = {warps / 4 * gpu.sms}, .block = {THREADS}}; }

template <int FLOATS>
__global__ void occupancy(const float* x, float* out, int count) {
  constexpr int WIDTH = at_most(FLOATS, 4), LOADS = FLOATS / WIDTH, APART = THREADS * WIDTH;
#pragma unroll 1
  for (int i = blockIdx.x * THREADS * FLOATS + threadIdx.x * WIDTH; i < count; i += gridDim.x * THREADS * FLOATS) {
    Vector<float, WIDTH> values[LOADS];
    for (int j = 0; j < LOADS; ++j) values[j] = load<WIDTH>(x + i + j * APART);
    for (int j = 0; j < LOADS; ++j) store(out + i + j * APART, values[j]);
  }
}
