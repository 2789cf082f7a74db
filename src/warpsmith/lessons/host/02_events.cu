// Events: time the GPU's work by the GPU's own clock.
//
// Bottleneck: a launch returns before its kernel has run, so a clock on the host would time only the queueing.
// Change:     an event is a mark in the queue, which the GPU stamps with the time as it passes.
// Left:       the copies and the kernel take turns, though the GPU has separate engines for them.
#include <warpsmith/testing.cuh>
using namespace warpsmith;
using test::check;

constexpr int THREADS = 256;

__global__ void twice(float* values, int count) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < count) values[i] *= 2;
}

int main(int words, char** arguments) {
  const int count = words > 1 ? atoi(arguments[1]) : 10000;
  const size_t bytes = count * sizeof(float);
  const std::vector<float> before = test::numbers<float>(count);
  std::vector<float> after(count);
  float* on_device;
  check(cudaMalloc(&on_device, bytes));
  cudaEvent_t marks[4];
  for (cudaEvent_t& mark : marks) check(cudaEventCreate(&mark));
  twice<<<1, THREADS>>>(on_device, 0);  // a kernel's first launch also loads its code, which is not to be timed

  check(cudaEventRecord(marks[0]));
  check(cudaMemcpy(on_device, before.data(), bytes, cudaMemcpyHostToDevice));
  check(cudaEventRecord(marks[1]));
  twice<<<(count + THREADS - 1) / THREADS, THREADS>>>(on_device, count);
  check(cudaEventRecord(marks[2]));
  check(cudaMemcpy(after.data(), on_device, bytes, cudaMemcpyDeviceToHost));
  check(cudaEventRecord(marks[3]));
  check(cudaEventSynchronize(marks[3]));  // an event has no time until the GPU has passed it

  const char* steps[] = {"copy in", "kernel", "copy out"};
  for (int i = 0; i < 3; ++i) {
    float milliseconds;
    check(cudaEventElapsedTime(&milliseconds, marks[i], marks[i + 1]));
    printf("%-8s %9.3f ms\n", steps[i], milliseconds);
  }
  for (cudaEvent_t mark : marks) check(cudaEventDestroy(mark));
  check(cudaFree(on_device));
  test::expect("after", after, [&](int i) { return 2 * before[i]; });
  return test::passed();
}
