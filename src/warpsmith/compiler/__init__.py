"""The backend of `torch.compile`: our ops where they win, and Inductor for the rest.

An installed Warpsmith is found by its entry point. Importing this package also makes `backend="warpsmith"` known, for
a source tree that is not installed. `import warpsmith` does not import it, since it needs Dynamo.
"""

import torch._dynamo

from warpsmith.compiler.inductor import backend
from warpsmith.compiler.reporting import Report, report

__all__ = ["Report", "backend", "report"]

if "warpsmith" not in torch.compiler.list_backends():
    torch._dynamo.register_backend(backend, name="warpsmith")
