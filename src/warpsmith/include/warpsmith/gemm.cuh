// The GEMM lessons, for C++.
#pragma once

#include <warpsmith/cluster.cuh>
#include <warpsmith/hopper_output.cuh>
#include <warpsmith/ring.cuh>
#include <warpsmith/levels.cuh>
#include <warpsmith/tile_order.cuh>
#include <warpsmith/wmma.cuh>

// The attribute is an error before sm_90, where `cluster_rank` leaves nothing of the kernel anyway.
#pragma push_macro("__cluster_dims__")
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#undef __cluster_dims__
#define __cluster_dims__(...)
#endif
// Each lesson gets a namespace. Its own includes have all been read by now, and so add nothing to it.
namespace warpsmith::detail {
namespace {
namespace gemm_naive {
#include "../../lessons/gemm_cuda_cores/01_naive.cu"
}
namespace gemm_coalesced {
#include "../../lessons/gemm_cuda_cores/02_coalesced.cu"
}
namespace gemm_shared {
#include "../../lessons/gemm_cuda_cores/03_shared.cu"
}
namespace gemm_tile_1d {
#include "../../lessons/gemm_cuda_cores/04_tile_1d.cu"
}
namespace gemm_tile_2d {
#include "../../lessons/gemm_cuda_cores/05_tile_2d.cu"
}
namespace gemm_vector {
#include "../../lessons/gemm_cuda_cores/06_vector.cu"
}
namespace gemm_warp_tiles {
#include "../../lessons/gemm_cuda_cores/07_warp_tiles.cu"
}
namespace gemm_double_buffer {
#include "../../lessons/gemm_cuda_cores/08_double_buffer.cu"
}
namespace gemm_wmma {
#include "../../lessons/gemm_tensor_cores/01_wmma.cu"
}
namespace gemm_wmma_tiles {
#include "../../lessons/gemm_tensor_cores/02_wmma_tiles.cu"
}
namespace gemm_wmma_buffered {
#include "../../lessons/gemm_tensor_cores/03_wmma_buffered.cu"
}
namespace gemm_cp_async {
#include "../../lessons/gemm_tensor_cores/04_cp_async.cu"
}
namespace gemm_mma {
#include "../../lessons/gemm_tensor_cores/05_mma.cu"
}
namespace gemm_pipeline {
#include "../../lessons/gemm_tensor_cores/06_pipeline.cu"
}
namespace gemm_tma_wgmma {
#include "../../lessons/gemm_hopper/01_tma_wgmma.cu"
}
namespace gemm_specialised {
#include "../../lessons/gemm_hopper/02_specialised.cu"
}
namespace gemm_persistent {
#include "../../lessons/gemm_hopper/03_persistent.cu"
}
namespace gemm_pingpong {
#include "../../lessons/gemm_hopper/04_pingpong.cu"
}
namespace gemm_cluster {
#include "../../lessons/gemm_hopper/05_cluster.cu"
}
namespace gemm_stream_k {
#include "../../lessons/gemm_hopper/06_stream_k.cu"
}
namespace gemm_e4m3 {
#include "../../lessons/gemm_hopper/07_fp8.cu"
}
#pragma pop_macro("__cluster_dims__")

template <typename T, Level LEVEL>
Refusal try_gemm(const T* a, const T* b, T* c, int m, int n, int k, float alpha, float beta, const Gpu& gpu,
                 cudaStream_t stream) {
  auto plain = [&](auto kernel, Launch launch) {
    return start(kernel, launch, gpu, stream, a, b, c, m, n, k, alpha, beta);
  };
  auto by_tma = [&](auto kernel, Launch launch, const auto&... more) -> Refusal {
    if (k == 0) return "TMA cannot describe an empty matrix";
    return start(kernel, launch, gpu, stream, Matrix{a, m, k}, Matrix{b, k, n}, Matrix{c, m, n}, c, m, n, k, alpha,
                 beta, more...);
  };
  constexpr bool FLOAT = same<T, float>;
#define WARPSMITH_LEVEL(NAME, TAKES, HOW, KERNEL, LAUNCH)                                                            \
  if constexpr (LEVEL == Level::NAME && (TAKES)) return HOW(gemm_##NAME::KERNEL, gemm_##NAME::LAUNCH(m, n, k, gpu)); \
  else
  WARPSMITH_LEVEL(naive, FLOAT, plain, gemm, launch)
  WARPSMITH_LEVEL(coalesced, FLOAT, plain, gemm, launch)
  WARPSMITH_LEVEL(shared, FLOAT, plain, gemm, launch)
  WARPSMITH_LEVEL(tile_1d, FLOAT, plain, gemm, launch)
  WARPSMITH_LEVEL(tile_2d, true, plain, gemm<T>, launch)
  WARPSMITH_LEVEL(vector, FLOAT, plain, gemm, launch)
  WARPSMITH_LEVEL(warp_tiles, true, plain, gemm<T>, launch)
  WARPSMITH_LEVEL(double_buffer, FLOAT, plain, gemm, launch)
  WARPSMITH_LEVEL(wmma, true, plain, gemm<T>, launch<T>)
  WARPSMITH_LEVEL(wmma_tiles, !FLOAT, plain, gemm<T>, launch<T>)
  WARPSMITH_LEVEL(wmma_buffered, !FLOAT, plain, gemm<T>, launch<T>)
  WARPSMITH_LEVEL(cp_async, !FLOAT, plain, gemm<T>, launch)
  WARPSMITH_LEVEL(mma, !FLOAT, plain, gemm<T>, launch)
  WARPSMITH_LEVEL(pipeline, !FLOAT, plain, gemm<T>, launch)
  WARPSMITH_LEVEL(tma_wgmma, !FLOAT, by_tma, gemm<T>, launch)
  WARPSMITH_LEVEL(specialised, !FLOAT, by_tma, gemm<T>, launch)
  WARPSMITH_LEVEL(persistent, !FLOAT, by_tma, gemm<T>, launch)
  WARPSMITH_LEVEL(pingpong, !FLOAT, by_tma, gemm<T>, launch)
  WARPSMITH_LEVEL(cluster, !FLOAT, by_tma, gemm<T>, launch)
#undef WARPSMITH_LEVEL
  if constexpr (LEVEL == Level::stream_k && !FLOAT) {
    const Launch launch = gemm_stream_k::launch(m, n, k, gpu);
    return by_tma(gemm_stream_k::gemm<T>, launch, Workspace(launch, stream));
  } else if constexpr (LEVEL == Level::best) {
#define WARPSMITH_TOOK(NAME) !try_gemm<T, Level::NAME>(a, b, c, m, n, k, alpha, beta, gpu, stream)
    const int tiles = ceil_div(m, 128) * ceil_div(n, 128);  // when they are few, a level with smaller ones is faster
    if constexpr (FLOAT) {
      if (4 * tiles < gpu.sms ? WARPSMITH_TOOK(tile_1d) : WARPSMITH_TOOK(double_buffer)) return nullptr;
    } else {
      if (tiles > gpu.sms ? WARPSMITH_TOOK(persistent) : WARPSMITH_TOOK(tma_wgmma)) return nullptr;
      if (WARPSMITH_TOOK(pipeline)) return nullptr;
      if constexpr (same<T, half>)
        if (WARPSMITH_TOOK(wmma_buffered)) return nullptr;
      if (WARPSMITH_TOOK(warp_tiles)) return nullptr;
    }
#undef WARPSMITH_TOOK
    return try_gemm<T, Level::tile_2d>(a, b, c, m, n, k, alpha, beta, gpu, stream);
  } else {
    static_assert(NO_SUCH_LEVEL<LEVEL>, "gemm has no such level for this type");
  }
}

}  // namespace
}  // namespace warpsmith::detail

namespace warpsmith {

// c = alpha * a @ b + beta * c. All are row-major: a is m x k, b is k x n. When beta is 0, c is not read.
template <typename T, Level LEVEL = Level::best>
static void gemm(const T* a, const T* b, T* c, int m, int n, int k, cudaStream_t stream = nullptr, float alpha = 1,
                 float beta = 0) {
  detail::is_empty("a", a, {m, k}), detail::is_empty("b", b, {k, n});
  if (detail::is_empty("c", c, {m, n})) return;
  detail::require("gemm", detail::try_gemm<T, LEVEL>(a, b, c, m, n, k, alpha, beta, detail::this_gpu(), stream));
}

// The same from e4m3, with b given as n x k. `alpha` is the product of their scales.
template <Float16 T>
static void gemm_fp8(const e4m3* a, const e4m3* b_transposed, T* c, int m, int n, int k, cudaStream_t stream = nullptr,
                     float alpha = 1, float beta = 0) {
  using namespace detail;
  const bool no_depth = is_empty("a", a, {m, k}) | is_empty("b_transposed", b_transposed, {n, k});
  if (is_empty("c", c, {m, n})) return;
  const Gpu gpu = this_gpu();
  const Launch launch = no_depth ? refuse("TMA cannot describe an empty matrix") : gemm_e4m3::launch(m, n, k, gpu);
  require("gemm_fp8", start(gemm_e4m3::gemm<T>, launch, gpu, stream, Matrix{a, m, k}, Matrix{b_transposed, n, k},
                            Matrix{c, m, n}, c, m, n, k, alpha, beta));
}

}  // namespace warpsmith
