// Gives an output its first values, for a spec that asks for that: an input's bytes, or with none, zeros.
#include <warpsmith/launch.cuh>
using namespace warpsmith;

constexpr int THREADS = 256, BYTES = 16;

constexpr Launch launch(int count) { return {.grid = {ceil_div(count, THREADS * BYTES)}, .block = {THREADS}}; }

__global__ void fill(const uint8_t* from, uint8_t* to, int count) {
  const int first = (blockIdx.x * THREADS + threadIdx.x) * BYTES;
  if (first + BYTES <= count) {
    *reinterpret_cast<uint4*>(to + first) = from ? *reinterpret_cast<const uint4*>(from + first) : uint4{};
  } else {
    for (int i = first; i < count; ++i) to[i] = from ? from[i] : 0;
  }
}
