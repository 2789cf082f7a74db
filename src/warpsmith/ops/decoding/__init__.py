"""The kernels of a decoding step, which has one row for each of 1 to 64 sequences. `nn/decoding` puts them in order.

Such a step is bound by reading the weights, and the memory bus would idle between two short kernels. So from sm_90 each
kernel lets its successor start at once, loads what the step does not write, and only then waits for its predecessor.
It writes nothing before it waits. A step must begin with an ordinary launch, so that no earlier write is missed.
"""
