// A softmax's maximum and denominator, gathered in one pass.
#pragma once

#include <warpsmith/launch.cuh>

namespace warpsmith {

// The largest of some values, and the sum of exp(value - largest) over them.
struct Partial {
  float largest, sum;
};

// Not -inf: a row may begin with -inf, and exp(-inf - -inf) is NaN.
__device__ __forceinline__ Partial no_values() { return {-FLT_MAX, 0}; }

// Two partials join once both sums are scaled to the larger maximum.
struct Join {
  __device__ __forceinline__ Partial operator()(Partial one, Partial other) const {
    const float largest = fmaxf(one.largest, other.largest);
    return {largest, one.sum * __expf(one.largest - largest) + other.sum * __expf(other.largest - largest)};
  }
};

__device__ __forceinline__ Partial include(Partial seen, float4 x) {
  const float largest = fmaxf(seen.largest, fmaxf(fmaxf(x.x, x.y), fmaxf(x.z, x.w)));
  const float added = __expf(x.x - largest) + __expf(x.y - largest) + __expf(x.z - largest) + __expf(x.w - largest);
  return {largest, seen.sum * __expf(seen.largest - largest) + added};
}

__device__ __forceinline__ float4 normalise(float4 x, Partial row) {
  const float scale = 1 / row.sum;
  return make_float4(__expf(x.x - row.largest) * scale, __expf(x.y - row.largest) * scale,
                     __expf(x.z - row.largest) * scale, __expf(x.w - row.largest) * scale);
}

}  // namespace warpsmith
