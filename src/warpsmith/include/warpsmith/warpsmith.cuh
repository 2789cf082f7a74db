// The whole C++ API. docs/cpp.md describes it.
#pragma once

#include <warpsmith/attention.cuh>
#include <warpsmith/gemm.cuh>
#include <warpsmith/memory.cuh>
#include <warpsmith/reductions.cuh>
