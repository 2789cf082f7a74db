// Streams: copy one chunk while another is computed.
//
// Bottleneck: the copy in, the kernel and the copy out each waited for all of the one before.
// Change:     each chunk takes the three steps in a stream of its own. Only the work within a stream is ordered.
// Left:       every byte still crosses the bus twice. Real programs keep their data on the GPU between kernels.
#include <algorithm>

#include <warpsmith/testing.cuh>
using namespace warpsmith;
using test::check;

constexpr int THREADS = 256, CHUNKS = 4;

__global__ void twice(float* values, int count) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < count) values[i] *= 2;
}

int main(int words, char** arguments) {
  const int count = words > 1 ? atoi(arguments[1]) : 10000;
  const std::vector<float> before = test::numbers<float>(count);
  float *pinned, *on_device;
  // The system may move ordinary memory, so the GPU can copy in the background only from memory that is pinned.
  check(cudaMallocHost(&pinned, count * sizeof(float)));
  check(cudaMalloc(&on_device, count * sizeof(float)));
  std::copy(before.begin(), before.end(), pinned);
  cudaStream_t streams[CHUNKS];
  for (cudaStream_t& stream : streams) check(cudaStreamCreate(&stream));

  const int chunk = (count + CHUNKS - 1) / CHUNKS;
  for (int first = 0; first < count; first += chunk) {
    const cudaStream_t stream = streams[first / chunk];
    const int size = std::min(chunk, count - first);
    check(cudaMemcpyAsync(on_device + first, pinned + first, size * sizeof(float), cudaMemcpyHostToDevice, stream));
    twice<<<(size + THREADS - 1) / THREADS, THREADS, 0, stream>>>(on_device + first, size);
    check(cudaMemcpyAsync(pinned + first, on_device + first, size * sizeof(float), cudaMemcpyDeviceToHost, stream));
  }
  for (cudaStream_t stream : streams) check(cudaStreamSynchronize(stream));  // until then, it is all only queued

  test::expect("pinned", std::vector<float>(pinned, pinned + count), [&](int i) { return 2 * before[i]; });
  for (cudaStream_t stream : streams) check(cudaStreamDestroy(stream));
  check(cudaFree(on_device));
  check(cudaFreeHost(pinned));
  return test::passed();
}
