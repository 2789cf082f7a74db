"""Tensors in 8 or 4 bits with scales, and their products."""
