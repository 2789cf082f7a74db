// Online softmax: the maximum and the sum in one pass, with a block for each row.
//
// Bottleneck: three trips to memory for each element.
// Change:     carry the sum relative to the maximum so far, and rescale it when that grows. With a whole block
//             on a row, few rows are under way at once, so the second pass finds its row still in the cache.
// Left:       a very wide row leaves the cache all the same, and a few of them cannot fill the GPU.
#include <warpsmith/online_softmax.cuh>
#include <warpsmith/reduce.cuh>
using namespace warpsmith;

constexpr int THREADS = 512;  // tune: 128, 256, 512, 1024

constexpr Launch launch(int rows, int cols, Gpu) {
  if (cols % 4) return refuse("the width must be a multiple of 4, so that every row starts on 16 bytes");
  return {.grid = {rows}, .block = {THREADS}};
}

__global__ void softmax(const float* x, float* out, int rows, int cols) {
  const float4* from = reinterpret_cast<const float4*>(x + blockIdx.x * cols);
  float4* to = reinterpret_cast<float4*>(out + blockIdx.x * cols);

  Partial row = no_values();
  for (int i = threadIdx.x; i < cols / 4; i += THREADS) row = include(row, from[i]);
  row = block_reduce<THREADS>(row, Join());
  for (int i = threadIdx.x; i < cols / 4; i += THREADS) to[i] = normalise(from[i], row);
}
