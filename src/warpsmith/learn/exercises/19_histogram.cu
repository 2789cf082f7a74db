// A histogram
//
// Here the data decides where a thread writes, so any two threads may meet, and the counts need atomics. With few bins,
// the whole GPU queues for the same few words. Atomics work on shared memory too. So each block can count into a
// private histogram there, and add it to the global one just once, at its end.
//
// Task:  give each block a private histogram.
// Limit: at most 32 global store requests
// Limit: at most 640 global load requests
// Read:  docs/learn/patterns.md
// If:    "races on shared" Two threads may count the same bin, so counting needs atomicAdd in shared memory too.
//        Barriers go between the steps: after the clearing, and after the counting.
// If:    "store requests" A block should add to each global bin once, with one thread for each bin.
// Hint:  There are three steps, with barriers between: clear a __shared__ int own[BINS], count into it with atomicAdd,
//        and let thread b add own[b] to bins[b].
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256, BINS = 64;

// Each value is from 0 to BINS - 1.
__global__ void histogram(const int* values, int* bins, int count) {
  const int first = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS;
#if SOLUTION
  __shared__ int own[BINS];
  if (threadIdx.x < BINS) own[threadIdx.x] = 0;
  __syncthreads();  // the bins are clear
  for (int i = first; i < count; i += stride) atomicAdd(&own[values[i]], 1);
  __syncthreads();  // the block has counted all its values
  if (threadIdx.x < BINS) atomicAdd(&bins[threadIdx.x], own[threadIdx.x]);
#else
  for (int i = first; i < count; i += stride) atomicAdd(&bins[values[i]], 1);  // TODO
#endif
}

void solve(const int* values, int* bins, int count) {
  cudaMemset(bins, 0, BINS * sizeof(int));
  histogram<<<8, THREADS>>>(values, bins, count);
}

int main() {
  const int count = 10000;
  const test::Input<int> values(count, 0, 63);
  const test::Output<int> bins(64);
  solve(values, bins, count);
  test::expect("bins", bins, [&](int bin) { return test::sum(count, [&](int i) { return values.at(i) == bin; }); });
  return test::passed();
}
