"""Checks, times and explains kernels."""
