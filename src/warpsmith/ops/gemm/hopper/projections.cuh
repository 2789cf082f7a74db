// The epilogue of products that share their input, such as those of Q, K and V. Each has whole tiles to itself.
#pragma once

#include "epilogue.cuh"

// out[i] = values + bias[i]. The products lie side by side; or if TALL, one below another, as the gradients of their
// weights do. `Sums` is float if any has a bias, and else Element.
template <int COUNT, bool TALL, typename Sums>
struct Projections {
  using Staged = Sums;
  using Inputs = Values<Element>;
  static constexpr bool BIASED = same<Sums, float>;

  struct Projection {
    Matrix<Element> out, bias;
    int first, size;  // its first column or row among those of all the products, and how many it has
    int has_bias;

    // From a place among all the products to that in `out`.
    __device__ __forceinline__ Place own(Place at) const {
      int& along = TALL ? at.row : at.col;
      along -= first;
      at.is_inside &= along < size;
      return at;
    }
  } products[COUNT];

  __device__ __forceinline__ const Projection& product_at(Place at) const {
    int index = 0;
    for (int i = 1; i < COUNT; ++i) index += (TALL ? at.row : at.col) >= products[i].first;
    return products[index];
  }

  __device__ __forceinline__ void prefetch(Box) const {}

  __device__ __forceinline__ Inputs fetch(Place at) const {
    if (!BIASED) return {};
    const Projection& product = product_at(at);
    at.is_inside &= product.has_bias != 0;
    return product.bias.load(product.own(at));
  }

  __device__ __forceinline__ void apply(const Values<Staged>& values, const Inputs& bias, Place at) const {
    const Projection& product = product_at(at);
    const auto biased = [&](int i) { return values[i] + bias[i]; };
    if constexpr (BIASED) product.out.store(product.own(at), Values<Element>::of(biased));
    else product.out.store(product.own(at), values);
  }
};
