"""Attention on mma.sync, for the GPUs that have no wgmma."""
