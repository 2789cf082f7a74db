// The attention lessons, for C++.
#pragma once

#include <cmath>
#include <optional>
#include <warpsmith/reduce.cuh>
#include <warpsmith/levels.cuh>
#include <warpsmith/swizzle.cuh>
#include <warpsmith/vector.cuh>

// Each lesson gets a namespace. Its own includes have all been read by now, and so add nothing to it.
namespace warpsmith::detail {
namespace {
namespace attention_naive {
#include "../../lessons/attention/01_naive.cu"
}
namespace attention_tiled {
#include "../../lessons/attention/02_tiled.cu"
}
namespace attention_tensor_cores {
#include "../../lessons/attention/03_tensor_cores.cu"
}

template <typename T, Level LEVEL, bool CAUSAL>
Refusal try_attention(const T* q, const T* k, const T* v, T* out, int heads, int queries, int keys, int d, float scale,
                      const Gpu& gpu, cudaStream_t stream) {
  auto run = [&](auto kernel, auto launch) {
    return start(kernel, launch(heads, queries, keys, d, gpu), gpu, stream, q, k, v, out, queries, keys, scale);
  };
  if constexpr (LEVEL == Level::naive) {
    const Launch launch = attention_naive::launch(heads, queries, keys, d, gpu);
    return start(attention_naive::attention<T, CAUSAL>, launch, gpu, stream, q, k, v, out, queries, keys, d, scale,
                 Workspace(launch, stream));
  } else if constexpr (LEVEL == Level::tiled) {  // whose `launch` refuses the sizes that are not here
    using attention_tiled::attention;
    return run(d == 32   ? &attention<T, 32, CAUSAL>
               : d == 64 ? &attention<T, 64, CAUSAL>
               : d == 96 ? &attention<T, 96, CAUSAL>
                         : &attention<T, 128, CAUSAL>,
               attention_tiled::launch);
  } else if constexpr (LEVEL == Level::tensor_cores && Float16<T>) {
    using attention_tensor_cores::attention;
    return run(d == 64 ? &attention<T, 64, CAUSAL> : &attention<T, 128, CAUSAL>, attention_tensor_cores::launch);
  } else if constexpr (LEVEL == Level::best) {
#define WARPSMITH_TRY(NAME) \
  try_attention<T, Level::NAME, CAUSAL>(q, k, v, out, heads, queries, keys, d, scale, gpu, stream)
    if constexpr (Float16<T>)
      if (!WARPSMITH_TRY(tensor_cores)) return nullptr;
    return WARPSMITH_TRY(tiled) ? WARPSMITH_TRY(naive) : nullptr;
#undef WARPSMITH_TRY
  } else {
    static_assert(NO_SUCH_LEVEL<LEVEL>, "attention has no such level for this type");
  }
}

}  // namespace
}  // namespace warpsmith::detail

namespace warpsmith {

// q and out are heads x queries x d, and k and v heads x keys x d, where `heads` counts those of the whole batch.
// A causal query sees no key after its own position. By default the scale is 1 / sqrt(d).
template <typename T, Level LEVEL = Level::best>
static void attention(const T* q, const T* k, const T* v, T* out, int heads, int queries, int keys, int d,
                      cudaStream_t stream = nullptr, bool causal = false, std::optional<float> scale = {}) {
  using namespace detail;
  is_empty("k", k, {heads, keys, d}), is_empty("v", v, {heads, keys, d});
  if (is_empty("q", q, {heads, queries, d}) | is_empty("out", out, {heads, queries, d})) return;
  const auto run = causal ? &try_attention<T, LEVEL, true> : &try_attention<T, LEVEL, false>;
  const float factor = scale.value_or(1 / std::sqrt(float(d)));
  require("attention", run(q, k, v, out, heads, queries, keys, d, factor, this_gpu(), stream));
}

}  // namespace warpsmith
