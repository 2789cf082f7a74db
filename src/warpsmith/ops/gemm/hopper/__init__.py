"""The GEMM for sm_90, in CUDA C++. `kernel.cuh` is the place to start."""
