"""What every op stands on: kernels, plans, devices, compilers, the cache and the launcher."""
