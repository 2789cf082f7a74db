"""CUDA C++ kernels: reading a `.cu` file, compiling it with NVRTC, and making a Kernel of it."""
