// Climbs the GEMM ladder from C++: checks each level against cuBLAS, and prints its speed.
//
//   ladder [SIZE]
#include <cublas_v2.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <warpsmith/gemm.cuh>

namespace ws = warpsmith;
using ws::Level;

template <typename T>
class Ladder {
 public:
  explicit Ladder(int size) : n_(size), a_(random(1)), b_(random(2)), c_(size_t(size) * size) {
    cublasHandle_t cublas;
    if (cublasCreate(&cublas)) throw std::runtime_error("cuBLAS cannot start");
    const cudaDataType type = ws::same<T, float> ? CUDA_R_32F : CUDA_R_16F;
    const float one = 1, zero = 0;
    // cuBLAS is column-major, so it computes the transpose: B.T @ A.T.
    cublas_seconds_ = seconds([&] {
      if (cublasGemmEx(cublas, CUBLAS_OP_N, CUBLAS_OP_N, n_, n_, n_, &one, b_.data(), type, n_, a_.data(), type, n_,
                       &zero, c_.data(), type, n_, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT))
        throw std::runtime_error("cuBLAS failed");
    });
    cublasDestroy(cublas);
    expected_ = c_.to_host();
    printf("\n%s, %d cubed\n", ws::same<T, float> ? "fp32" : "fp16", n_);
    print("cuBLAS", cublas_seconds_, "");
  }

  template <Level LEVEL>
  Ladder& climb(const char* name) {
    ws::check(cudaMemset(c_.data(), 0xff, c_.size() * sizeof(T)));  // NaN, so that nothing unwritten passes
    try {
      const double time = seconds([&] { ws::gemm<T, LEVEL>(a_.data(), b_.data(), c_.data(), n_, n_, n_); });
      const bool right = matches(c_.to_host());
      print(name, time, right ? "matches cuBLAS" : "WRONG");
      passed &= right;
    } catch (const ws::Refused& refusal) {
      printf("%-14s %s\n", name, refusal.what());
    }
    return *this;
  }

  bool passed = true;

 private:
  std::vector<T> random(int seed) const {
    std::minstd_rand generator(seed);
    std::uniform_real_distribution<float> uniform(-1, 1);
    std::vector<T> values(size_t(n_) * n_);
    for (T& value : values) value = T(uniform(generator));
    return values;
  }

  // The median of a few runs, after one that is not timed.
  template <typename Work>
  double seconds(Work work) {
    std::vector<double> times(5);
    work();
    for (double& time : times) timer_.start(), work(), time = timer_.stop();
    std::sort(times.begin(), times.end());
    return times[2];
  }

  // Both round their result, and each sums in its own order. Results are about sqrt(n) / 3 in size.
  bool matches(const std::vector<T>& got) const {
    const double rounding = ws::same<T, float> ? 0x1p-23 : 0x1p-10, summing = n_ * 0x1p-22 * (1 + std::sqrt(n_) / 16);
    return std::equal(got.begin(), got.end(), expected_.begin(), [&](float ours, float theirs) {
      return std::abs(ours - theirs) <= rounding * std::abs(theirs) + summing;
    });
  }

  void print(const char* name, double time, const char* verdict) const {
    const double tflops = 2e-12 * n_ * n_ * n_ / time;
    printf("%-14s %10.1f us %7.1f TFLOPS %4.0f%%  %s\n", name, 1e6 * time, tflops, 100 * cublas_seconds_ / time,
           verdict);
  }

  int n_;
  ws::Buffer<T> a_, b_, c_;
  ws::Timer timer_;
  std::vector<T> expected_;
  double cublas_seconds_;
};

#define CLIMB(name) climb<Level::name>(#name)

int main(int count, char** arguments) try {
  const int size = count > 1 ? atoi(arguments[1]) : 4096;
  if (size < 1 || size >= 32768) return puts("usage: ladder [SIZE], with a size from 1 to 32767"), 2;
  if (int gpus; cudaGetDeviceCount(&gpus)) return puts("There is no GPU here."), 77;

  Ladder<float> floats(size);
  floats.CLIMB(naive).CLIMB(coalesced).CLIMB(shared).CLIMB(tile_1d).CLIMB(tile_2d).CLIMB(vector).CLIMB(warp_tiles);
  floats.CLIMB(double_buffer).CLIMB(best);
  Ladder<half> halves(size);
  halves.CLIMB(wmma).CLIMB(wmma_tiles).CLIMB(wmma_buffered).CLIMB(cp_async).CLIMB(mma).CLIMB(pipeline);
  halves.CLIMB(tma_wgmma).CLIMB(specialised).CLIMB(persistent).CLIMB(pingpong).CLIMB(cluster);
  halves.CLIMB(stream_k).CLIMB(best);
  return !(floats.passed && halves.passed);
} catch (const std::exception& error) {
  return fprintf(stderr, "%s\n", error.what()), 1;
}
