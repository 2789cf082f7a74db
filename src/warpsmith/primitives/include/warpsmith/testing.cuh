// Host code with which a small program tests itself: arrays on the device, and a comparison that says what is wrong.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace warpsmith::test {

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  printf("CUDA reports: %s.\n", cudaGetErrorString(error));
  exit(1);
}

// Whole numbers, the same on every run. Floats add them with no rounding, so every order of a sum gives one result.
template <typename T>
std::vector<T> numbers(int count, int lowest = 1, int highest = 99) {
  static unsigned state = 1;
  std::vector<T> values(count);
  for (T& value : values) {
    state = state * 1664525 + 1013904223;
    value = T(float(lowest + int(state >> 8) % (highest - lowest + 1)));
  }
  return values;
}

// Device memory that nothing has written. It converts to its pointer.
template <typename T>
class Output {
 public:
  explicit Output(int count) : count_(count) { check(cudaMalloc(&pointer_, count * sizeof(T))); }
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  ~Output() { cudaFree(pointer_); }

  operator T*() const { return pointer_; }

  std::vector<T> to_host() const {
    std::vector<T> values(count_);
    check(cudaMemcpy(values.data(), pointer_, count_ * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  T* pointer_;
  int count_;
};

// Device memory that holds `numbers`. The host reads them with `at`.
template <typename T>
class Input {
 public:
  explicit Input(int count, int lowest = 1, int highest = 99)
      : on_host_(numbers<T>(count, lowest, highest)), on_device_(count) {
    check(cudaMemcpy(on_device_, on_host_.data(), count * sizeof(T), cudaMemcpyHostToDevice));
  }

  operator const T*() const { return on_device_; }
  double at(int i) const { return float(on_host_[i]); }

 private:
  std::vector<T> on_host_;
  Output<T> on_device_;
};

// The sum of term(0), term(1) and so on.
template <typename Term>
double sum(int count, Term term) {
  double total = 0;
  for (int i = 0; i < count; ++i) total += term(i);
  return total;
}

// Element i of a times b, for row-major matrices a (m x k) and b (k x n), as a function of i.
template <typename T>
auto product(const Input<T>& a, const Input<T>& b, int n, int k) {
  return [&a, &b, n, k](int i) { return sum(k, [&](int j) { return a.at(i / n * k + j) * b.at(j * n + i % n); }); };
}

// Ends the program unless each element i is within `tolerance` of wanted(i).
template <typename T, typename Wanted>
void expect(const char* name, const std::vector<T>& values, Wanted wanted, double tolerance = 0) {
  check(cudaGetLastError());
  int wrong = 0, first = 0;
  for (int i = 0; i < int(values.size()); ++i) {
    if (fabs(double(values[i]) - wanted(i)) <= tolerance) continue;  // a NaN fails this too
    if (wrong++ == 0) first = i;
  }
  if (wrong == 0) return;
  printf("Wrong: %s[%d] is %.9g, and should be %.9g. Wrong elements: %d of %zu.\n", name, first, double(values[first]),
         double(wanted(first)), wrong, values.size());
  exit(1);
}

template <typename T, typename Wanted>
void expect(const char* name, const Output<T>& values, Wanted wanted, double tolerance = 0) {
  check(cudaGetLastError());
  expect(name, values.to_host(), wanted, tolerance);
}

// What `main` returns.
inline int passed() {
  check(cudaDeviceSynchronize());
  printf("Every result is right.\n");
  return 0;
}

}  // namespace warpsmith::test
