// The other functions, and the program that runs one test by its name.
#include <cstdio>

#include "testing.cuh"

TEST(errors) {
  EXPECT(throws<ws::Error>("copying: cudaErrorInvalidValue: invalid argument",
                           [] { ws::check(cudaErrorInvalidValue, "copying"); }));
  alignas(16) static float memory[8];
  EXPECT(throws<ws::Refused>("x must start on 16 bytes", [] { ws::relu(memory + 1, memory, 4); }));
  EXPECT(throws<ws::Refused>("negative size", [] { ws::transpose(memory, memory, -1, 4); }));
  EXPECT(throws<ws::Refused>("2^30 elements", [] { ws::softmax(memory, memory, 1 << 16, 1 << 16); }));
}

TEST(buffer) {
  need_gpu();
  ws::Buffer<int> first(std::vector<int>{1, 2, 3}), second = std::move(first);
  EXPECT(first.size() == 0 && second.to_host() == std::vector<int>({1, 2, 3}));
  EXPECT(throws<ws::Error>("out of memory", [] { ws::Buffer<char>(size_t(1) << 46); }));
  EXPECT(cudaGetLastError() == cudaSuccess);
}

__global__ void spin() {
  for (const long long start = clock64(); clock64() - start < 10'000'000;) continue;
}

TEST(timer) {
  need_gpu();
  ws::Timer timer;
  timer.start();
  spin<<<1, 1>>>();
  EXPECT(timer.stop() > 1e-3);  // no GPU has a clock of 10 GHz
}

TEST(occupancy) {
  need_gpu();
  EXPECT(ws::occupancy(spin, 256).share == 1);
  EXPECT(ws::occupancy(spin, 32, 48 * 1024).blocks <= 4);
}

TEST(add) {
  need_gpu();
  const Input<float> x(4099), y(4099);
  auto sum = [&](int i) { return x[i] + y[i]; };
  EXPECT(gives<float>(4099, 1e-7, [&](float* out) { ws::add(x, y, out, 4099); }, sum));
  EXPECT(gives<float>(4099, 1e-7, [&](float* out) { ws::add<Level::naive>(x, y, out, 4099); }, sum));
  EXPECT(gives<float>(4099, 1e-7, [&](float* out) { ws::add<Level::grid_stride>(x, y, out, 4099); }, sum));
}

TEST(activations) {
  need_gpu();
  const Input<float> x(1027);
  auto is = [&](auto function, auto formula) {
    return gives<float>(
        1027, 1e-6, [&](float* out) { function(x, out, 1027, nullptr); }, [&](int i) { return formula(x[i]); });
  };
  EXPECT(is(ws::gelu<>, [](double x) { return x / 2 * (1 + std::erf(x / std::sqrt(2))); }));
  EXPECT(
      is(ws::gelu_tanh<>, [](double x) { return x / 2 * (1 + std::tanh(0.7978845608 * (x + 0.044715 * x * x * x))); }));
  EXPECT(is(ws::relu<Level::scalar>, [](double x) { return x > 0 ? x : 0; }));
  EXPECT(is(ws::sigmoid<Level::vector>, [](double x) { return 1 / (1 + std::exp(-x)); }));
}

TEST(transpose) {
  need_gpu();
  const Input<float> x(35 * 79);
  auto swapped = [&](int i) { return x[i % 35 * 79 + i / 35]; };
  EXPECT(gives<float>(35 * 79, 0, [&](float* out) { ws::transpose(x, out, 35, 79); }, swapped));
  EXPECT(gives<float>(35 * 79, 0, [&](float* out) { ws::transpose<Level::naive>(x, out, 35, 79); }, swapped));
  EXPECT(gives<float>(35 * 79, 0, [&](float* out) { ws::transpose<Level::tiled>(x, out, 35, 79); }, swapped));
}

// The mean of term(x) over each of three rows.
template <typename Term>
static std::vector<double> means(const Input<float>& x, int cols, Term term) {
  std::vector<double> found(3);
  for (int i = 0; i < 3 * cols; ++i) found[i / cols] += term(x[i]) / cols;
  return found;
}

TEST(softmax) {
  need_gpu();
  for (int cols : {79, 4100, 70000}) {  // one for each level that the default chooses
    const Input<float> x(3 * cols);
    const auto mean = means(x, cols, [](double x) { return std::exp(x); });
    auto share = [&](int i) { return std::exp(x[i]) / mean[i / cols] / cols; };
    EXPECT(gives<float>(3 * cols, 1e-4 / cols, [&](float* out) { ws::softmax(x, out, 3, cols); }, share));
  }
}

TEST(layer_norm) {
  need_gpu();
  for (int cols : {79, 4100}) {
    const Input<float> x(3 * cols), bias(cols);
    const auto mean = means(x, cols, [](double x) { return x; }),
               square = means(x, cols, [](double x) { return x * x; });
    EXPECT(gives<float>(
        3 * cols, 1e-5, [&](float* out) { ws::layer_norm(x, nullptr, bias, out, 3, cols); },
        [&](int i) {
          const double centre = mean[i / cols];
          return (x[i] - centre) / std::sqrt(square[i / cols] - centre * centre + 1e-5) + bias[i % cols];
        }));
  }
}

TEST(rms_norm) {
  need_gpu();
  const int cols = 4100;
  const Input<float> x(3 * cols), weight(cols);
  const auto square = means(x, cols, [](double x) { return x * x; });
  auto scaled = [&](int i) { return x[i] / std::sqrt(square[i / cols]) * weight[i % cols]; };
  EXPECT(gives<float>(3 * cols, 1e-5, [&](float* out) { ws::rms_norm(x, weight, out, 3, cols); }, scaled));
}

int main(int count, char** arguments) try {
  if (count != 2 || !tests().contains(arguments[1])) return puts("usage: tests NAME"), 2;
  tests()[arguments[1]]();
} catch (const Skipped&) {
  return puts("It needs a GPU that is not here."), 77;
} catch (const std::exception& error) {
  return puts(error.what()), 1;
}
