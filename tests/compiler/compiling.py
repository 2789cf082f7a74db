"""Compiles with our backend, but with a cheap one behind it in place of Inductor."""

import torch

from warpsmith import compiler
from warpsmith.compiler.inductor import Backend


class Traced(Backend):
    """AOTAutograd traces the rewritten graph, as it does for Inductor. The result runs op by op."""

    def __init__(self):
        super().__init__()
        self.codes = []

    def compile_rest(self, module, inputs, mode, options):
        self.codes.append(module.code)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)


def results(function, inputs):
    """The outputs, and the gradients of a random weighting of them."""
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    generator = torch.Generator().manual_seed(1)
    terms = [(y * torch.randn(y.shape, generator=generator).to(y)).sum() for y in outputs if y.requires_grad]
    if terms:
        sum(terms).backward()
    return outputs, [x.grad for x in leaves]


def compare(function, inputs, around=lambda function: function, tolerance=1e-4, **settings):
    """Asserts that the compiled function agrees with the plain one. Returns the kinds replaced, and the reasons."""
    torch.compiler.reset()
    settings = {"backend": Traced(), "fullgraph": True, "options": {"warpsmith.force": True}} | settings
    compiled = torch.compile(function, **settings)
    ours, theirs = (results(around(one), inputs) for one in (compiled, function))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    report = compiler.report()
    kinds = sorted(one.kind for one, count in report.replaced.items() for _ in range(count))
    return kinds, " ".join(one.reason for one in report.left_alone)
