// A whole program: allocate, copy in, launch, copy out, and check each step.
//
// Change:  none yet. The host only queues the kernel, and the copy that follows waits for it.
// Left:    nothing says how long any of it took.
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr int THREADS = 256;

// CUDA's functions return their errors, and a program that ignores them goes on with garbage.
void check(cudaError_t error, const char* step) {
  if (error == cudaSuccess) return;
  fprintf(stderr, "%s: %s\n", step, cudaGetErrorString(error));
  exit(1);
}

__global__ void twice(float* values, int count) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < count) values[i] *= 2;  // the last block has threads to spare
}

int main() {
  const int count = 10000;
  const size_t bytes = count * sizeof(float);
  std::vector<float> on_host(count);
  for (int i = 0; i < count; ++i) on_host[i] = i;

  float* on_device;
  check(cudaMalloc(&on_device, bytes), "allocating");
  check(cudaMemcpy(on_device, on_host.data(), bytes, cudaMemcpyHostToDevice), "copying in");
  twice<<<(count + THREADS - 1) / THREADS, THREADS>>>(on_device, count);
  check(cudaGetLastError(), "launching");  // a launch returns nothing, so ask whether it was refused
  // A fault inside the kernel shows only here, at the first call that waits for it.
  check(cudaMemcpy(on_host.data(), on_device, bytes, cudaMemcpyDeviceToHost), "copying out");
  check(cudaFree(on_device), "freeing");

  int wrong = 0;
  for (int i = 0; i < count; ++i) wrong += on_host[i] != 2 * i;
  puts(wrong ? "Some results are wrong." : "Every result is right.");
  return wrong > 0;
}
