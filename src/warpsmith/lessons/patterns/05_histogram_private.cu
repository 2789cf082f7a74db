// A private histogram for each block, in shared memory.
//
// Bottleneck: the whole GPU queued for the same 256 words of global memory.
// Change:     a block counts into its own bins, and adds them to the global ones once, at its end.
// Left:       the data also decides the banks, so lanes conflict. And the bins must fit in shared memory.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256, BLOCKS = 16, BINS = 256;

__global__ void histogram(const unsigned char* bytes, int* bins, int count) {
  __shared__ int own[BINS];
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) own[bin] = 0;
  __syncthreads();  // the bins are clear
  const int first = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS;
  for (int i = first; i < count; i += stride) atomicAdd(&own[bytes[i]], 1);
  __syncthreads();  // the block has counted all its bytes
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) atomicAdd(&bins[bin], own[bin]);
}

int main() {
  const int count = 65536;
  const test::Input<unsigned char> bytes(count, 0, BINS - 1);
  const test::Output<int> bins(BINS);
  test::check(cudaMemset(bins, 0, BINS * sizeof(int)));
  histogram<<<BLOCKS, THREADS>>>(bytes, bins, count);
  test::expect("bins", bins, [&](int bin) { return test::sum(count, [&](int i) { return bytes.at(i) == bin; }); });
  return test::passed();
}
