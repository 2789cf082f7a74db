// float4 and its like.
//
// g++ traces no structure that a call takes from memory or returns to it. So these copy themselves as one
// integer of their size, which it does trace, and which is also the one access that a GPU would make.
#pragma once

namespace emulator {
template <int SIZE>
struct Word;
template <>
struct Word<4> {
  using Type = uint32_t;
};
template <>
struct Word<8> {
  using Type = uint64_t;
};
template <>
struct Word<16> {
  using Type = unsigned __int128;
};

template <typename T>
__forceinline__ T& copy_whole(T& to, const T& from) {
  using Type = typename Word<sizeof(T)>::Type;
  *reinterpret_cast<Type*>(&to) = *reinterpret_cast<const Type*>(&from);
  return to;
}
}  // namespace emulator

#define EMULATOR_COPIES(Name)                                                          \
  Name() = default;                                                                    \
  __forceinline__ Name(const Name& other) { emulator::copy_whole(*this, other); }      \
  __forceinline__ Name& operator=(const Name& other) { return emulator::copy_whole(*this, other); }

#define EMULATOR_PAIR(Name, T)                  \
  struct alignas(2 * sizeof(T)) Name {          \
    T x, y;                                     \
    Name(T x, T y) : x(x), y(y) {}              \
    EMULATOR_COPIES(Name)                       \
  };                                            \
  inline Name make_##Name(T x, T y) { return {x, y}; }

#define EMULATOR_QUAD(Name, T)                                  \
  struct alignas(4 * sizeof(T)) Name {                          \
    T x, y, z, w;                                               \
    Name(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}        \
    EMULATOR_COPIES(Name)                                       \
  };                                                            \
  inline Name make_##Name(T x, T y, T z, T w) { return {x, y, z, w}; }

EMULATOR_PAIR(float2, float)
EMULATOR_PAIR(int2, int)
EMULATOR_PAIR(uint2, unsigned)
EMULATOR_PAIR(double2, double)
EMULATOR_QUAD(float4, float)
EMULATOR_QUAD(int4, int)
EMULATOR_QUAD(uint4, unsigned)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
