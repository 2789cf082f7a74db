// What the C++ tests share. Each compares a function with a plain loop in double.
#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <random>
#include <warpsmith/warpsmith.cuh>

namespace ws = warpsmith;
using ws::Level;

struct Skipped {};

inline std::map<std::string, std::function<void()>>& tests() {
  static std::map<std::string, std::function<void()>> all;
  return all;
}

#define TEST(name)                                                     \
  static void test_##name();                                           \
  static const bool has_##name = (tests()[#name] = test_##name, true); \
  static void test_##name()

#define EXPECT(test) \
  if (!(test)) throw std::logic_error(__FILE__ ":" + std::to_string(__LINE__) + ": " #test)

inline void need_gpu(int arch = 0) {
  if (int gpus; cudaGetDeviceCount(&gpus)) throw Skipped();
  if (arch && ws::detail::this_gpu().arch != arch) throw Skipped();
}

// Random values, on both sides.
template <typename T>
struct Input {
  std::vector<T> host;
  ws::Buffer<T> device;

  explicit Input(size_t count) : host(count) {
    static std::mt19937 generator(0);
    std::normal_distribution<float> normal;
    for (T& value : host) value = T(normal(generator));
    device = ws::Buffer<T>(host);
  }
  double operator[](size_t i) const { return float(host[i]); }
  operator const T*() const { return device.data(); }
};

// Runs `call(out)` on NaN, with a guard band after it, and holds element i to `expected(i)`.
template <typename T, typename Call, typename Expected>
bool gives(size_t count, double tolerance, Call call, Expected expected) {
  const ws::Buffer<T> out(std::vector<T>(count + 64, T(NAN)));
  call(out.data());
  const std::vector<T> got = out.to_host();
  for (size_t i = 0; i < got.size(); ++i) {
    const double value = float(got[i]), wanted = i < count ? expected(i) : 0;
    if (!(i < count ? std::abs(value - wanted) <= tolerance * (1 + std::abs(wanted)) : std::isnan(value))) return false;
  }
  return true;
}

template <typename Exception, typename Call>
bool throws(const std::string& words, Call call) try {
  return call(), false;
} catch (const Exception& error) {
  return std::string(error.what()).find(words) != std::string::npos;
}
