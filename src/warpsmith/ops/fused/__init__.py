"""The linear layers of a transformer, with the elementwise work between them in their epilogues.

These ops are what `accelerate` and the compile backend call. `layout.py` says which products each pass needs,
`portable.py` runs them one by one on any GPU, and `hopper.py` fuses them.
"""
