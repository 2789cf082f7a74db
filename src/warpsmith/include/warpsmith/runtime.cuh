// What the C++ API needs of CUDA's runtime: errors, memory, time, and facts about the GPU.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>
#include <warpsmith/launch.cuh>

namespace warpsmith {

// A call to CUDA failed.
class Error : public std::runtime_error {
 public:
  Error(cudaError_t code, const std::string& doing)
      : std::runtime_error(doing + ": " + cudaGetErrorName(code) + ": " + cudaGetErrorString(code)), code(code) {}
  cudaError_t code;
};

// A kernel does not take this problem or this GPU. Nothing was launched.
class Refused : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

inline void check(cudaError_t code, const char* doing = "CUDA") {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed for it
  throw Error(code, doing);
}

// Owns `size` elements on the current GPU. It moves, and does not copy.
template <typename T>
class Buffer {
 public:
  explicit Buffer(size_t size = 0) : size_(size) {
    void* memory = nullptr;
    if (size > SIZE_MAX / sizeof(T)) throw Error(cudaErrorMemoryAllocation, "allocating a buffer");
    if (size) check(cudaMalloc(&memory, size * sizeof(T)), "allocating a buffer");
    memory_.reset(static_cast<T*>(memory));
  }

  explicit Buffer(const std::vector<T>& values) : Buffer(values.size()) {
    if (!size_) return;
    check(cudaMemcpy(data(), values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice), "filling a buffer");
    check(cudaStreamSynchronize(nullptr), "filling a buffer");  // so that any stream may read it
  }

  T* data() const { return memory_.get(); }
  size_t size() const { return memory_ ? size_ : 0; }

  // Waits for `stream`, and returns what it left here.
  std::vector<T> to_host(cudaStream_t stream = nullptr) const {
    std::vector<T> values(size());
    if (values.empty()) return values;
    check(cudaMemcpyAsync(values.data(), data(), size_ * sizeof(T), cudaMemcpyDeviceToHost, stream),
          "reading a buffer");
    check(cudaStreamSynchronize(stream), "reading a buffer");
    return values;
  }

 private:
  struct Free {
    void operator()(T* memory) const { cudaFree(memory); }
  };
  std::unique_ptr<T, Free> memory_;
  size_t size_;
};

// The GPU's time for what a stream does between `start` and `stop`.
class Timer {
 public:
  explicit Timer(cudaStream_t stream = nullptr) : stream_(stream), start_(new_event()), stop_(new_event()) {}

  void start() { check(cudaEventRecord(start_.get(), stream_), "starting a timer"); }

  // Waits for the stream, and returns seconds.
  double stop() {
    float milliseconds;
    check(cudaEventRecord(stop_.get(), stream_), "stopping a timer");
    check(cudaEventSynchronize(stop_.get()), "waiting for a timer");
    check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "reading a timer");
    return milliseconds / 1e3;
  }

 private:
  struct Destroy {
    void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  };
  using Event = std::unique_ptr<CUevent_st, Destroy>;

  static Event new_event() {
    cudaEvent_t event;
    check(cudaEventCreate(&event), "making a timer");
    return Event(event);
  }

  cudaStream_t stream_;
  Event start_, stop_;
};

namespace detail {

inline int fact(cudaDeviceAttr which) {
  int device, value;
  check(cudaGetDevice(&device), "finding the GPU");
  check(cudaDeviceGetAttribute(&value, which, device), "asking about the GPU");
  return value;
}

}  // namespace detail

struct Occupancy {
  int blocks;    // on one SM
  double share;  // of the threads that the SM could hold
};

template <typename Kernel>
Occupancy occupancy(Kernel kernel, int threads, size_t dynamic_shared_bytes = 0) {
  int blocks;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, dynamic_shared_bytes), "occupancy");
  return {blocks,
          double(blocks * ceil_div(threads, WARP) * WARP) / detail::fact(cudaDevAttrMaxThreadsPerMultiProcessor)};
}

}  // namespace warpsmith
