"""The depthwise convolution of channels-last images, in CUDA C++."""
