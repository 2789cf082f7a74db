// A sum by a tree: each block halves its values in shared memory, and adds the last one to the total.
//
// Change:  none yet. The threads that work stay side by side, so whole warps fall idle, and no bank has a conflict.
// Left:    a block passes nine barriers for 256 additions, and every partial sum goes through shared memory.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256;

__global__ void sum(const float* x, float* total, int count) {
  __shared__ float partial[THREADS];
  const int t = threadIdx.x, i = blockIdx.x * THREADS + t;
  partial[t] = i < count ? x[i] : 0;  // a thread with no element must still come to the barriers
  __syncthreads();                    // every value is there
  for (int half = THREADS / 2; half > 0; half /= 2) {
    if (t < half) partial[t] += partial[t + half];
    __syncthreads();  // the next round reads this one's sums
  }
  if (t == 0) atomicAdd(total, partial[0]);
}

int main() {
  const int count = 100000;
  const test::Input<float> x(count);
  const test::Output<float> total(1);
  test::check(cudaMemset(total, 0, sizeof(float)));
  sum<<<(count + THREADS - 1) / THREADS, THREADS>>>(x, total, count);
  test::expect("total", total, [&](int) { return test::sum(count, [&](int i) { return x.at(i); }); });
  return test::passed();
}
