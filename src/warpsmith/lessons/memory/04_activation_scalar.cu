// An activation, one element a thread. GELU, ReLU and sigmoid differ only in a template argument.
//
// Change:  some thirty instructions of arithmetic for GELU, which hide behind the wait for memory.
// Left:    with one input, a thread has only 4 bytes in flight.
#include <warpsmith/activations.cuh>
using namespace warpsmith;

constexpr int THREADS = 256;

constexpr Launch launch(int count, Gpu) { return {.grid = {ceil_div(count, THREADS)}, .block = {THREADS}}; }

template <Activation ACTIVATION>
__global__ void activation(const float* x, float* out, int count) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < count) out[i] = activate<ACTIVATION>(x[i]);
}
