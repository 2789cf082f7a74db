#pragma once

#include "cuda_fp16.h"

using __nv_bfloat16 = emulator::Short<emulator::from_bfloat16, emulator::to_bfloat16>;
using nv_bfloat16 = __nv_bfloat16;
EMULATOR_PAIR(bfloat162, nv_bfloat16)
using __nv_bfloat162 = bfloat162;
using nv_bfloat162 = bfloat162;

__forceinline__ float __bfloat162float(const nv_bfloat16& x) { return x; }
inline nv_bfloat16 __float2bfloat16(float x) { return x; }
inline nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
inline bfloat162 __floats2bfloat162_rn(float x, float y) { return {x, y}; }
inline float2 __bfloat1622float2(bfloat162 pair) { return {pair.x, pair.y}; }
