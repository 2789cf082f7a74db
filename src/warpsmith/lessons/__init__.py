"""Courses of short CUDA kernels, one idea a file. docs/learn/ goes with them."""
