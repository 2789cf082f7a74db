"""Weights that are 2:4 sparse, and their products."""
