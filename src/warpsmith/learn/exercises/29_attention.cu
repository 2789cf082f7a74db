// Attention in one pass
//
// Attention scores a query against every key, and averages the values with the softmax of those scores as weights.
// The softmax seems to need a first pass, for the maximum. But sums that were made with an old maximum can be mended:
// when it rises from m to m', multiply them by exp(m - m'). This online softmax is the heart of FlashAttention.
//
// Task:  read each key once. Keep a running maximum, and rescale both sums whenever it rises.
// Limit: at most 2,000 global load requests
// Read:  docs/learn/attention.md
// If:    "nan, and" expf has overflowed, or has given 0 for every key. `most` must start below any score, and follow
//        the largest so far.
// If:    "Wrong:" When the maximum rises, both `total` and `weighted` must shrink by expf(old - new), before the new
//        key is added to them.
// Hint:  For each key, find the new maximum, and multiply `total` and `weighted` by expf(old - new) before you add to
//        them. The first old maximum is -INFINITY, and its factor is 0.
#include <warpsmith/reduce.cuh>
#include <warpsmith/testing.cuh>
using namespace warpsmith;

constexpr int D = 32;  // channels of a query, a key or a value: one for each lane

// One warp for each query.
__global__ void attention(const float* q, const float* k, const float* v, float* out, int keys) {
  const int lane = threadIdx.x;
  const float query = q[blockIdx.x * D + lane] * rsqrtf(D);
  const auto score_of = [&](int key) { return warp_reduce(query * k[key * D + lane], Sum()); };

  float most = -INFINITY, total = 0, weighted = 0;
#if SOLUTION
  for (int key = 0; key < keys; ++key) {
    const float score = score_of(key);
    const float new_most = fmaxf(most, score);
    const float rescale = expf(most - new_most), weight = expf(score - new_most);
    total = total * rescale + weight;
    weighted = weighted * rescale + weight * v[key * D + lane];
    most = new_most;
  }
#else
  for (int key = 0; key < keys; ++key) most = fmaxf(most, score_of(key));  // TODO: do without this pass.
  for (int key = 0; key < keys; ++key) {
    const float weight = expf(score_of(key) - most);
    total += weight;
    weighted += weight * v[key * D + lane];
  }
#endif
  out[blockIdx.x * D + lane] = weighted / total;
}

void solve(const float* q, const float* k, const float* v, float* out, int queries, int keys) {
  attention<<<queries, D>>>(q, k, v, out, keys);
}

int main() {
  const int queries = 4, keys = 50;
  // The scores are small, then too large for expf, then too far below 0 for it, and then far apart.
  for (const auto [lowest, highest] : {std::pair(0, 1), {0, 12}, {-12, 0}, {-20, 20}}) {
    const test::Input<float> q(queries * 32, 0, max(-lowest, highest)), k(keys * 32, lowest, highest), v(keys * 32);
    const test::Output<float> out(queries * 32);
    solve(q, k, v, out, queries, keys);
    const auto average = [&](int i) {
      const auto weight = [&](int key) {
        return exp(test::sum(32, [&](int j) { return q.at(i / 32 * 32 + j) * k.at(key * 32 + j); }) / sqrt(32.0));
      };
      return test::sum(keys, [&](int key) { return weight(key) * v.at(key * 32 + i % 32); }) / test::sum(keys, weight);
    };
    test::expect("out", out, average, 0.02);
  }
  return test::passed();
}
