"""Ops that move each element once: add, the activations, swiglu, transpose."""
