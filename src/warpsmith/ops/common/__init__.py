"""What the ops that take whole tensors share: their request, their way to a kernel, and most of their spec."""
