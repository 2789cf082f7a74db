// Quantizes a matrix with any strides to 4 bits. A warp makes a tile, and four lanes share each of its rows.
//
// fitting.py explains the steps. To give its bits, no product here may be fused into a sum: hence __fmul_rn.
#include <warpsmith/int4.cuh>
using namespace warpsmith;

constexpr int WARPS = 4, SHARE = 32;  // a lane's elements of a group
constexpr int WIDEST_SPAN = 32, NARROWEST_SPAN = 27;

constexpr Launch launch(int groups, int strips) {
  return {.grid = {ceil_div(groups * strips, WARPS)}, .block = {WARPS * 32}};
}

template <typename Value, typename Merge>
__device__ __forceinline__ Value over_group(Value value, Merge merge) {
  value = merge(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return merge(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// The steps that one scale and zero point allow.
struct Grid {
  float reciprocal, fewest, most;

  __device__ __forceinline__ Grid(float scale, float zero_point, float largest) : reciprocal(1 / scale) {
    const float reach = floorf(reciprocal * largest);
    fewest = -fminf(zero_point, reach);
    most = fminf(15 - zero_point, reach);
  }

  __device__ __forceinline__ float exact(float x) const { return __fmul_rn(x, reciprocal); }
  __device__ __forceinline__ float rounded(float x) const { return fminf(fmaxf(rintf(exact(x)), fewest), most); }
};

__device__ __forceinline__ float fourth_power(float x) { return (x * x) * (x * x); }

template <typename T>
__global__ __launch_bounds__(WARPS * WARP) void quantize_int4(const T* x, int* data, int n, int k, int64_t row_stride,
                                                              int64_t col_stride, int groups, int strips) {
  constexpr float LARGEST = same<T, half> ? 65504.0f : 0x1.fep127f;
  const int index = blockIdx.x * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
  if (index >= groups * strips) return;
  const int strip = index / groups, group = index % groups;
  WeightTile& tile = reinterpret_cast<WeightTile*>(data)[int64_t(group) * strips + strip];

  Vector<uint32_t, 4> codes[2] = {};
  uint32_t scales = 0;
  for (int second = 0; second < 2; ++second) {
    // Read the lane's share of a row, and find the group's range.
    const int own_row = lane / 4 * 2 + second, row = strip * STRIP + own_row;
    float values[SHARE], low = 0, high = 0;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      const int col = group * GROUP + i / 2 * 8 + lane % 4 * 2 + i % 2;
      values[i] = row < n && col < k ? float(x[row * row_stride + col * col_stride]) : 0;
      low = fminf(low, values[i]);
      high = fmaxf(high, isfinite(values[i]) ? values[i] : INFINITY);
    }
    low = over_group(low, [](float a, float b) { return fminf(a, b); });
    high = over_group(high, [](float a, float b) { return fmaxf(a, b); });
    const bool is_finite = high < INFINITY;
    if (!is_finite) low = high = 0;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) values[i] = is_finite ? values[i] : 0;

    // Try each span.
    const float unit = __fmul_rn(high, 1.0f / 480) - __fmul_rn(low, 1.0f / 480);
    auto scale_for = [&](int span) { return fmaxf(float(bfloat16(unit * span)), FLT_MIN); };
    const float widest = scale_for(WIDEST_SPAN), zero_point = fminf(rintf(-low * (1 / widest)), 15);
    float best = widest, least = INFINITY;
#pragma unroll 1
    for (int span = WIDEST_SPAN; span >= NARROWEST_SPAN; --span) {
      const float scale = scale_for(span);
      const Grid grid(scale, zero_point, LARGEST);
      int total = 0;
#pragma unroll
      for (int i = 0; i < SHARE; ++i) total += int(fourth_power(16 * (grid.exact(values[i]) - grid.rounded(values[i]))));
      const float error = over_group(total, [](int a, int b) { return a + b; }) * fourth_power(scale / widest);
      best = error < least ? scale : best;
      least = fminf(least, error);
    }

    // Encode.
    const Grid grid(best, zero_point, LARGEST);
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      const uint32_t code = grid.rounded(values[i]) + zero_point;
      codes[i / 16].at[i / 4 % 4] |= code << (i % 2 * 16 + i / 2 % 2 * 8 + second * 4);
    }
    scales |= (is_finite ? __float_as_uint(best) >> 16 : 0x7fc0) << 16 * second;
    if (lane % 4 == 0) tile.zero_points[own_row] = zero_point;
  }
  tile.codes[0][lane] = codes[0];
  tile.codes[1][lane] = codes[1];
  if (lane % 4 == 0) tile.scales[lane / 4] = scales;
}
