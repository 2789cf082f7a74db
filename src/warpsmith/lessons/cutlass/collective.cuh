// From Hopper on, a CUTLASS GEMM is a main loop, an epilogue and a tile scheduler, which builders put together.
#pragma once

#include "host.cuh"
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

template <int... SIZES>
using Sizes = cute::Shape<cute::Int<SIZES>...>;

template <typename T, typename Arch, typename Tile, typename Cluster, typename LoopSchedule, typename StoreSchedule,
          typename Scheduler = void>
struct Collective {
  using E = Element<T>;
  using Rows = cutlass::layout::RowMajor;
  using Cores = cutlass::arch::OpClassTensorOp;
  static constexpr int VECTOR = 16 / sizeof(T);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, Cores, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, E, Rows, VECTOR, E,
      Rows, VECTOR, StoreSchedule>::CollectiveOp;
  // The ring gets as many stages as fit beside the epilogue's shared memory.
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::SharedStorage))>;
  using Loop =
      typename cutlass::gemm::collective::CollectiveBuilder<Arch, Cores, E, Rows, VECTOR, E, Rows, VECTOR, float, Tile,
                                                            Cluster, Stages, LoopSchedule>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Loop, Epilogue, Scheduler>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  // Each stride is the pitch, a 1 that is known at compile time, and the step to the next matrix of a batch.
  static typename Gemm::Arguments arguments(const T* a, const T* b, T* c, int m, int n, int k, float alpha,
                                            float beta) {
    constexpr cute::_1 ONE;
    const int64_t of_a = k, of_c = n, none = 0;
    typename Gemm::Arguments all{cutlass::gemm::GemmUniversalMode::kGemm,
                                 {m, n, k, 1},
                                 {elements(a), {of_a, ONE, none}, elements(b), {ONE, of_c, none}},
                                 {{}, elements(c), {of_c, ONE, none}, elements(c), {of_c, ONE, none}}};
    all.epilogue.thread.alpha = alpha, all.epilogue.thread.beta = beta;
    cudaGetDevice(&all.hw_info.device_id);
    all.hw_info.sm_count = cutlass::KernelHardwareInfo::query_device_multiprocessor_count(all.hw_info.device_id);
    return all;
  }
};

// `order` counts through heuristic, m and n. `swizzle` is what the lessons call the band.
template <typename Scheduler>
void set_tile_order(Scheduler& scheduler, int order, int swizzle) {
  using Order = decltype(scheduler.raster_order);
  scheduler.raster_order = order == 0 ? Order::Heuristic : order == 1 ? Order::AlongM : Order::AlongN;
  scheduler.max_swizzle_size = swizzle;
}
