// Streams
//
// A stream is a queue of work for the GPU. What is in one stream runs in order, and different streams may overlap.
// Cut the data into chunks and give each a stream, and one chunk can be copied while another is computed:
//
//   cudaMemcpyAsync(to, from, bytes, kind, stream);
//   kernel<<<blocks, threads, 0, stream>>>(arguments);  // the 0 is for shared memory, which comes later
//
// Both return at once, so the host must wait before it reads the result. The emulator finishes each call before the
// next, and would not notice if that wait were missing.
//
// Task:  copy in, double and copy out each of the CHUNKS chunks in its own stream.
// Limit: at least 4 streams
// Limit: at least 2 copies in each stream
// Read:  docs/learn/host.md
// If:    "Wrong:" A chunk has been doubled twice, or not at all. Its kernel and both its copies need the chunk's own
//        part of the arrays.
// Hint:  Loop over the chunks. Chunk c begins at element c * chunk of both arrays, and all three of its calls take
//        streams[c].
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int THREADS = 256, CHUNKS = 4;

__global__ void twice(float* values) { values[blockIdx.x * THREADS + threadIdx.x] *= 2; }

// `values` is pinned memory of the host, from cudaMallocHost, which a copy needs if it is to overlap.
// `count` is a multiple of CHUNKS * THREADS.
void solve(float* values, int count) {
  float* on_device;
  cudaMalloc(&on_device, count * sizeof(float));
  cudaStream_t streams[CHUNKS];
  for (cudaStream_t& stream : streams) cudaStreamCreate(&stream);

#if SOLUTION
  const int chunk = count / CHUNKS;
  for (int c = 0; c < CHUNKS; ++c) {
    const int first = c * chunk;
    cudaMemcpyAsync(on_device + first, values + first, chunk * sizeof(float), cudaMemcpyHostToDevice, streams[c]);
    twice<<<chunk / THREADS, THREADS, 0, streams[c]>>>(on_device + first);
    cudaMemcpyAsync(values + first, on_device + first, chunk * sizeof(float), cudaMemcpyDeviceToHost, streams[c]);
  }
#else
  // TODO: these three steps take turns. Do them chunk by chunk.
  cudaMemcpy(on_device, values, count * sizeof(float), cudaMemcpyHostToDevice);
  twice<<<count / THREADS, THREADS>>>(on_device);
  cudaMemcpy(values, on_device, count * sizeof(float), cudaMemcpyDeviceToHost);
#endif

  cudaDeviceSynchronize();  // waits for every stream
  for (cudaStream_t stream : streams) cudaStreamDestroy(stream);
  cudaFree(on_device);
}

int main() {
  const int count = 4096;
  const std::vector<float> before = test::numbers<float>(count);
  float* pinned;
  test::check(cudaMallocHost(&pinned, count * sizeof(float)));
  for (int i = 0; i < count; ++i) pinned[i] = before[i];
  solve(pinned, count);
  test::expect("values", std::vector<float>(pinned, pinned + count), [&](int i) { return 2 * before[i]; });
  cudaFreeHost(pinned);
  return test::passed();
}
