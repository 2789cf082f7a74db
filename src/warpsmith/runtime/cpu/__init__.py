"""Runs GPU kernels from their own source on a CPU."""
