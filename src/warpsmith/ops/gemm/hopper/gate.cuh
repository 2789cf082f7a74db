// The epilogues of an MLP, whose hidden = activation(gate) * up, as in SwiGLU. One that is not gated has no `up`.
#pragma once

#include "epilogue.cuh"

// The matrices that one of these reads and writes are laid out alike, so they share the work of an address.
__device__ __forceinline__ Matrix<Element> like(Matrix<Element> model, Element* base) {
  model.base = base;
  return model;
}

// Of the first products. If there are two, their weights are stacked in each tile, and it is paired.
// With SAVES, it keeps the factors for the backward pass.
template <Activation ACTIVATION, bool SAVES, typename Bias>
struct Gate {
  using Staged = Element;
  Matrix<Element> hidden;
  Element *gate, *up;
  Bias gate_bias, up_bias;

  struct Inputs {
    decltype(gate_bias.load({})) gate_bias, up_bias;
  };

  __device__ __forceinline__ static Values<Element> biased(const Values<Element>& values, const auto& bias) {
    return same<Bias, Absent> ? values : Values<Element>::of([&](int i) { return values[i] + bias[i]; });
  }

  __device__ __forceinline__ void prefetch(Box box) const {
    gate_bias.prefetch(box);
    if (PARTNER) up_bias.prefetch(box);
  }

  __device__ __forceinline__ Inputs fetch(Place at) const {
    const auto first = gate_bias.load(at);
    return {first, PARTNER ? up_bias.load(at) : first};
  }

  __device__ __forceinline__ void apply(const Pair<Element>& values, const Inputs& inputs, Place at) const {
    const auto g = biased(values.own, inputs.gate_bias), u = biased(values.partner, inputs.up_bias);
    hidden.store(at, Values<Element>::of([&](int i) { return activate<ACTIVATION>(g[i]) * u[i]; }));
    if (SAVES) like(hidden, gate).store(at, g);
    if (SAVES) like(hidden, up).store(at, u);
  }

  __device__ __forceinline__ void apply(const Values<Element>& values, const Inputs& inputs, Place at) const {
    const auto g = biased(values, inputs.gate_bias);
    hidden.store(at, Values<Element>::of([&](int i) { return activate<ACTIVATION>(g[i]); }));
    if (SAVES) like(hidden, gate).store(at, g);
  }
};

// Of the product that gives hidden's gradient, which is never stored. With AGAIN, it makes `hidden` again.
template <Activation ACTIVATION, bool GATED, bool AGAIN>
struct GateBackward {
  using Staged = Element;
  using Inputs = Pair<Element>;
  static constexpr bool FETCHES_AHEAD = true;
  Matrix<Element> hidden;
  Element *gate, *up, *gate_grad, *up_grad;

  // Asking L2 for a whole tile of the factors beforehand measures slower.
  __device__ __forceinline__ void prefetch(Box) const {}

  __device__ __forceinline__ Inputs fetch(Place at) const {
    const auto g = like(hidden, gate).load(at);
    return {g, GATED ? like(hidden, up).load(at) : g};
  }

  __device__ __forceinline__ void apply(const Values<Element>& grad, const Inputs& inputs, Place at) const {
    const auto u = [&](int i) { return GATED ? inputs.partner[i] : 1.0f; };
    Tangent activated[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) activated[i] = tangent<ACTIVATION>(inputs.own[i]);
    like(hidden, gate_grad).store(at, Values<Element>::of([&](int i) { return grad[i] * activated[i].slope * u(i); }));
    if (GATED) like(hidden, up_grad).store(at, Values<Element>::of([&](int i) { return grad[i] * activated[i].value; }));
    if (AGAIN) hidden.store(at, Values<Element>::of([&](int i) { return activated[i].value * u(i); }));
  }
};
