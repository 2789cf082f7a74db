// The GEMM and attention. The example checks every other GEMM level.
#include <cuda_fp8.h>

#include "testing.cuh"

template <typename T, Level LEVEL = Level::best>
static bool multiplies(int m, int n, int k, double tolerance) {
  const Input<T> a(m * k), b(k * n), old(m * n);
  auto call = [&](T* c) {
    ws::check(cudaMemcpy(c, old, m * n * sizeof(T), cudaMemcpyDeviceToDevice));
    ws::gemm<T, LEVEL>(a, b, c, m, n, k, nullptr, 0.5f, -2);
  };
  return gives<T>(m * n, tolerance, call, [&](int at) {
    double sum = 0;
    for (int i = 0; i < k; ++i) sum += a[at / n * k + i] * b[i * n + at % n];
    return 0.5 * sum - 2 * old[at];
  });
}

TEST(gemm) {
  need_gpu();
  for (auto [m, n, k] : {std::tuple{35, 79, 19}, {131, 264, 72}, {9, 12, 4}, {1700, 1544, 8}, {8, 8, 0}}) {
    EXPECT(multiplies<float>(m, n, k, 2e-5));
    EXPECT(multiplies<half>(m, n, k, 6e-4));
    EXPECT(multiplies<ws::bfloat16>(m, n, k, 4e-3));
  }
  EXPECT(throws<ws::Refused>("multiples of 4", [] { multiplies<float, Level::vector>(35, 79, 19, 0); }));
  ws::gemm<float>(nullptr, nullptr, nullptr, 0, 0, 8);
}

TEST(gemm_fp8) {
  need_gpu(90);
  const int m = 131, n = 136, k = 144;
  const Input<__nv_fp8_e4m3> a(m * k), b(n * k);
  auto bytes = [](const __nv_fp8_e4m3* values) { return reinterpret_cast<const ws::e4m3*>(values); };
  auto call = [&](half* c) { ws::gemm_fp8(bytes(a), bytes(b), c, m, n, k, nullptr, 0.1f); };
  EXPECT(gives<half>(m * n, 4e-3, call, [&](int at) {
    double sum = 0;
    for (int i = 0; i < k; ++i) sum += a[at / n * k + i] * b[at % n * k + i];
    return 0.1 * sum;
  }));
}

static bool attends(int d, bool causal) {
  const int heads = 2, queries = 37, keys = 70;
  const Input<half> q(heads * queries * d), k(heads * keys * d), v(heads * keys * d);
  auto call = [&](half* out) { ws::attention<half>(q, k, v, out, heads, queries, keys, d, nullptr, causal); };
  return gives<half>(heads * queries * d, 2e-3, call, [&](int at) {
    const int row = at / d, first = row / queries * keys;
    double sum = 0, total = 0;
    for (int key = first; key < first + (causal ? row % queries + 1 : keys); ++key) {
      double score = 0;
      for (int i = 0; i < d; ++i) score += q[row * d + i] * k[key * d + i];
      const double weight = std::exp(score / std::sqrt(d));
      sum += weight, total += weight * v[key * d + at % d];
    }
    return total / sum;
  });
}

TEST(attention) {
  need_gpu();
  for (int d : {64, 32, 40}) EXPECT(attends(d, false) && attends(d, true));  // one for each level
}
