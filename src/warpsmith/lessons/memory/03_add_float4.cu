// float4: 16 bytes with each load.
//
// Bottleneck: to keep memory busy, its bandwidth times its latency must be in flight: megabytes on an H100.
// Change:     each thread takes four neighbours, which puts four times the bytes behind each instruction.
// Left:       nothing. It runs at the speed of a copy.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int THREADS = 256;

constexpr Launch launch(int count, Gpu) { return {.grid = {ceil_div(count, 4 * THREADS)}, .block = {THREADS}}; }

__global__ void add(const float* x, const float* y, float* out, int count) {
  const int i = 4 * (blockIdx.x * THREADS + threadIdx.x);
  if (i + 4 <= count) {  // the arrays start on 16 bytes, as a float4 must
    const float4 a = *reinterpret_cast<const float4*>(x + i);
    const float4 b = *reinterpret_cast<const float4*>(y + i);
    *reinterpret_cast<float4*>(out + i) = make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
  } else {  // one thread has the last few
    for (int j = i; j < count; ++j) out[j] = x[j] + y[j];
  }
}
