// The epilogues of a gated MLP, such as SwiGLU: hidden = activation(gate) * up.
#pragma once

#include "epilogue.cuh"

// Of the gate and up products, whose weights are stacked in each tile. With SAVES, it keeps both for the backward pass.
template <Activation ACTIVATION, bool SAVES>
struct Gate {
  using Staged = Element;
  struct Inputs {};
  Matrix<Element> hidden, gate, up;

  __device__ __forceinline__ void prefetch(Box) const {}
  __device__ __forceinline__ Inputs fetch(Place) const { return {}; }

  __device__ __forceinline__ void apply(const Pair<Element>& values, Inputs, Place at) const {
    const auto &g = values.own, &u = values.partner;
    hidden.store(at, Values<Element>::of([&](int i) { return activate<ACTIVATION>(g[i]) * u[i]; }));
    if (SAVES) gate.store(at, g);
    if (SAVES) up.store(at, u);
  }
};

// Of the product that gives hidden's gradient, which is never stored. With AGAIN, it makes `hidden` again.
template <Activation ACTIVATION, bool AGAIN>
struct GateBackward {
  using Staged = Element;
  using Inputs = Pair<Element>;
  Matrix<Element> gate, up, gate_grad, up_grad, hidden;

  __device__ __forceinline__ void prefetch(Box box) const {
    gate.prefetch(box);
    up.prefetch(box);
  }

  __device__ __forceinline__ Inputs fetch(Place at) const { return {gate.load(at), up.load(at)}; }

  __device__ __forceinline__ void apply(const Values<Element>& grad, const Inputs& inputs, Place at) const {
    const auto &g = inputs.own, &u = inputs.partner;
    Tangent activated[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) activated[i] = tangent<ACTIVATION>(g[i]);
    gate_grad.store(at, Values<Element>::of([&](int i) { return grad[i] * activated[i].slope * u[i]; }));
    up_grad.store(at, Values<Element>::of([&](int i) { return grad[i] * activated[i].value; }));
    if (AGAIN) hidden.store(at, Values<Element>::of([&](int i) { return activated[i].value * u[i]; }));
  }
};
