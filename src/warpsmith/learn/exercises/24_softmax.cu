// Find the bug: a softmax that overflows
//
// Softmax turns a row into shares: exp(x[i]) over the sum of exp(x[j]). A float holds exp(88) but not exp(89), and
// infinity over infinity is NaN. Subtracting one number from the whole row changes no share, so there is a choice of
// number that keeps every exponential at or below 1.
//
// Task:  this kernel gives each row a warp, and is right for small inputs. Make it right for all.
// Read:  docs/learn/reductions.md
// If:    "nan, and" expf has overflowed, or has given 0 for a whole row. Which number, taken from each element, makes
//        the largest exponent 0?
// If:    "Wrong:" The shares stay the same only if all 32 lanes subtract the same number, in both expf.
// Hint:  Find the row's maximum first, as the sum is found but with fmaxf, from -INFINITY. Subtract it in both expf.
#include <warpsmith/testing.cuh>
using namespace warpsmith;

__global__ void softmax(const float* x, float* out, int cols) {
  x += blockIdx.x * cols;
  out += blockIdx.x * cols;
  const int lane = threadIdx.x;
#if SOLUTION
  float most = -INFINITY;
  for (int i = lane; i < cols; i += 32) most = fmaxf(most, x[i]);
  for (int distance = 16; distance > 0; distance /= 2) most = fmaxf(most, __shfl_xor_sync(0xffffffff, most, distance));
  float sum = 0;
  for (int i = lane; i < cols; i += 32) sum += expf(x[i] - most);
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffff, sum, distance);
  for (int i = lane; i < cols; i += 32) out[i] = expf(x[i] - most) / sum;
#else
  float sum = 0;
  for (int i = lane; i < cols; i += 32) sum += expf(x[i]);
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffff, sum, distance);
  for (int i = lane; i < cols; i += 32) out[i] = expf(x[i]) / sum;
#endif
}

void solve(const float* x, float* out, int rows, int cols) { softmax<<<rows, 32>>>(x, out, cols); }

int main() {
  const int rows = 4, cols = 100;
  for (const auto [lowest, highest] : {std::pair(0, 5), {200, 205}, {-300, -295}, {-300, 300}, {-9000, 9000}}) {
    const test::Input<float> x(rows * cols, lowest, highest);
    const test::Output<float> out(rows * cols);
    solve(x, out, rows, cols);
    const auto share = [&](int i) {
      return 1 / test::sum(cols, [&](int j) { return exp(x.at(i / cols * cols + j) - x.at(i)); });
    };
    test::expect("out", out, share, 1e-6);
  }
  return test::passed();
}
