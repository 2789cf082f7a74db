"""Matrix products with a fused epilogue."""
