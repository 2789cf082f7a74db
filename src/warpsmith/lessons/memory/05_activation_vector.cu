// An activation, four elements a thread.
//
// Bottleneck: too few bytes in flight, and none at all while a thread computes.
// Change:     one 16-byte load and one 16-byte store. The four results are independent, so their arithmetic overlaps.
// Left:       nothing, short of fusing it into the kernel that makes its input.
#include <warpsmith/activations.cuh>
#include <warpsmith/vector.cuh>
using namespace warpsmith;

constexpr int THREADS = 256;

constexpr Launch launch(int count, Gpu) { return {.grid = {ceil_div(count, 4 * THREADS)}, .block = {THREADS}}; }

template <Activation ACTIVATION>
__global__ void activation(const float* x, float* out, int count) {
  const int i = 4 * (blockIdx.x * THREADS + threadIdx.x);
  if (i + 4 <= count) {
    Vector<float, 4> values = load<4>(x + i);
    for (float& value : values.at) value = activate<ACTIVATION>(value);
    store(out + i, values);
  } else {  // one thread has the last few
    for (int j = i; j < count; ++j) out[j] = activate<ACTIVATION>(x[j]);
  }
}
