// A histogram with atomics: the data decides where a thread writes, so any two threads may meet.
//
// Change:  none yet. atomicAdd loads, adds and stores as one step, where += would lose counts.
// Left:    every element is an atomic on global memory, and those on one bin must take turns.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256, BLOCKS = 16, BINS = 256;

__global__ void histogram(const unsigned char* bytes, int* bins, int count) {
  const int first = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS;
  for (int i = first; i < count; i += stride) atomicAdd(&bins[bytes[i]], 1);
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
