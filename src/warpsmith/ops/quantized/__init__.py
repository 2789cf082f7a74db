"""Tensors in 8 bits with scales, and their products."""
