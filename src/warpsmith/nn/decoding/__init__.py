"""Decodes with a language model of Transformers, one token at a time, by the kernels of `ops/decoding`.

The model's own `forward` is traced for one token, and those kernels replace the parts of the graph that they match.
The rest of it, such as the making of the mask, runs as it is. A CUDA graph then hides the cost of launching it all.
"""
