"""Weights in 4 bits, with a scale and a zero point for each group of 128, and their products."""
