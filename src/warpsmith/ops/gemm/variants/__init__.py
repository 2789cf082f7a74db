"""The Hopper GEMMs whose main loops work in registers."""
