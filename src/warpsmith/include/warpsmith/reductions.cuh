// The reduction lessons, for C++. Each works along the rows of a row-major matrix.
#pragma once

#include <warpsmith/cluster.cuh>
#include <warpsmith/online_softmax.cuh>
#include <warpsmith/reduce.cuh>
#include <warpsmith/levels.cuh>
#include <warpsmith/vector.cuh>

// The attribute is an error before sm_90, where `cluster_rank` leaves nothing of the kernel anyway.
#pragma push_macro("__cluster_dims__")
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#undef __cluster_dims__
#define __cluster_dims__(...)
#endif
// Each lesson gets a namespace. Its own includes have all been read by now, and so add nothing to it.
namespace warpsmith::detail {
namespace {
namespace softmax_naive {
#include "../../lessons/reductions/01_softmax_naive.cu"
}
namespace softmax_shuffles {
#include "../../lessons/reductions/02_softmax_shuffles.cu"
}
namespace softmax_online {
#include "../../lessons/reductions/03_softmax_online.cu"
}
namespace softmax_cluster {
#include "../../lessons/reductions/04_softmax_cluster.cu"
}
namespace layer_norm_two_pass {
#include "../../lessons/reductions/05_layer_norm_two_pass.cu"
}
namespace layer_norm_welford {
#include "../../lessons/reductions/06_layer_norm_welford.cu"
}
namespace rms_norm_registers {
#include "../../lessons/reductions/07_rms_norm.cu"
}
#pragma pop_macro("__cluster_dims__")

// Checks a matrix, its result, and those of the row's parameters that are given. Returns whether it is empty.
inline bool no_rows(const float* x, float* out, int rows, int cols, const float* weight = {}, const float* bias = {}) {
  is_empty("weight", weight, {weight ? cols : 0}), is_empty("bias", bias, {bias ? cols : 0});
  return is_empty("x", x, {rows, cols}) | is_empty("out", out, {rows, cols});
}

}  // namespace
}  // namespace warpsmith::detail

namespace warpsmith {

template <Level LEVEL = Level::best>
static void softmax(const float* x, float* out, int rows, int cols, cudaStream_t stream = nullptr) {
  using namespace detail;
  if (no_rows(x, out, rows, cols)) return;
  const Gpu gpu = this_gpu();
  auto run = [&](auto kernel, auto launch) {
    return start(kernel, launch(rows, cols, gpu), gpu, stream, x, out, rows, cols);
  };
  if constexpr (LEVEL == Level::best) {
    if (cols >= 65536 && !run(softmax_cluster::softmax, softmax_cluster::launch)) return;  // too wide for the cache
    if (cols >= 2048 && !run(softmax_online::softmax, softmax_online::launch)) return;     // enough for a whole block
    require("softmax", run(softmax_shuffles::softmax, softmax_shuffles::launch));
  }
  else if constexpr (LEVEL == Level::naive) require("softmax", run(softmax_naive::softmax, softmax_naive::launch));
  else if constexpr (LEVEL == Level::shuffles)
    require("softmax", run(softmax_shuffles::softmax, softmax_shuffles::launch));
  else if constexpr (LEVEL == Level::online) require("softmax", run(softmax_online::softmax, softmax_online::launch));
  else if constexpr (LEVEL == Level::cluster)
    require("softmax", run(softmax_cluster::softmax, softmax_cluster::launch));
  else static_assert(NO_SUCH_LEVEL<LEVEL>, "softmax has no such level");
}

// weight and bias may be null.
template <Level LEVEL = Level::best>
static void layer_norm(const float* x, const float* weight, const float* bias, float* out, int rows, int cols,
                       cudaStream_t stream = nullptr, float eps = 1e-5f) {
  using namespace detail;
  static_assert(LEVEL == Level::best || LEVEL == Level::two_pass || LEVEL == Level::welford, "no such level");
  if (no_rows(x, out, rows, cols, weight, bias)) return;
  const Gpu gpu = this_gpu();
  auto run = [&](auto kernel, auto launch) {
    require("layer_norm", start(kernel, launch(rows, cols, gpu), gpu, stream, x, weight, bias, out, rows, cols, eps));
  };
  if (LEVEL == Level::best ? cols % 4 == 0 && cols >= 2048 : LEVEL == Level::welford)
    run(layer_norm_welford::layer_norm, layer_norm_welford::launch);
  else
    run(layer_norm_two_pass::layer_norm, layer_norm_two_pass::launch);
}

// weight may be null. Its one level needs a width that is a multiple of 4.
template <Level LEVEL = Level::best>
static void rms_norm(const float* x, const float* weight, float* out, int rows, int cols, cudaStream_t stream = nullptr,
                     float eps = FLT_EPSILON) {
  using namespace detail;
  static_assert(LEVEL == Level::best || LEVEL == Level::registers, "no such level");
  if (no_rows(x, out, rows, cols, weight)) return;
  const Gpu gpu = this_gpu();
  const Launch launch = rms_norm_registers::launch(rows, cols, gpu);
  require("rms_norm", start(rms_norm_registers::rms_norm, launch, gpu, stream, x, weight, out, rows, cols, eps));
}

}  // namespace warpsmith
