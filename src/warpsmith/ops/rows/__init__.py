"""Ops that reduce each row: softmax and the norms."""
