"""A small call of any op and kernel, made from the op's spec alone, and what the contract does with such a call."""

import functools
import itertools
from typing import NamedTuple

import torch
from support import FP16, HALF, pattern
from torch.utils._pytree import tree_leaves, tree_map_only

from warpsmith.runtime import registry
from warpsmith.runtime.device import H100, NOWHERE
from warpsmith.runtime.op import FLOATS


class Subject(NamedTuple):
    """An op, and one of its kernels, or None for whichever an ordinary call runs."""

    name: str
    kernel: str | None
    shape: tuple[int, ...]
    dtype: str
    variant: int

    @property
    def op(self):
        return registry.find_op(self.name)

    @property
    def spec(self):
        return registry.find_spec(self.name)

    def call(self, place, seed=0):
        case = self.spec.variants(self.spec.case(self.shape, self.dtype))[self.variant]
        return self.spec.make(case, torch.device(place), seed).using(self.kernel)

    def training(self, call):
        """The call on the same memory, where each tensor that the kernels can differentiate needs a gradient."""
        if self.op.derivative is None:
            return call
        call = with_tensors(call, torch.Tensor.detach)
        for x in filter(is_float, arguments_of(call)):
            x.requires_grad_()
            if self.op.refusal(self.spec.request(call)):
                x.requires_grad_(False)
        return call

    def grown(self, step):
        """With `step` added to each size that a compiler does not fix, as it does modes and modules' buffers."""

        def constants(shape):
            call = self._replace(shape=tuple(shape)).call(NOWHERE)
            request = self.spec.request(call)
            buffers = tensors_in([x for x in arguments_of(call) if isinstance(x, torch.nn.Module)])
            return request.scalars, request.modes, [x.shape for x in buffers]

        shape, wanted = list(self.shape), constants(self.shape)
        for i, size in enumerate(self.shape):
            shape[i] = size + 2  # an even step, since half of a size is often a mode
            shape[i] = size + step if constants(shape) == wanted else size
        return self._replace(shape=tuple(shape))


@functools.cache
def subject_of(name, kernel):
    """The first of the spec's cases that the kernel takes on an H100: cut down if it can be, and with options."""
    spec = registry.find_spec(name)
    shapes = spec.hard_shapes(True)
    small = [tuple(min(size, 8 + 8 * i) for i, size in enumerate(shape)) for shape in shapes]
    ones_last = sorted([*small, *shapes], key=lambda shape: max(shape) == 1)
    dtypes = sorted(spec.dtypes, key=lambda dtype: dtype != "fp16") if HALF == FP16 else spec.dtypes
    for shape, dtype in itertools.product(ones_last, dtypes):
        for variant in reversed(range(len(spec.variants(spec.case(shape, dtype))))):
            subject = Subject(name, kernel, shape, dtype, variant)
            if refusal(subject, NOWHERE, H100) is None:
                return subject
    raise AssertionError(f"no case of the spec of {name} reaches its kernel {kernel}: add one to its small_shapes")


def refusal(subject, place, device=None):
    try:
        route = subject.spec.route(subject.training(subject.call(place)), device)
    except NotImplementedError as error:
        return str(error)
    return None if route.choice else route.reason


def is_float(x):
    return isinstance(x, torch.Tensor) and x.dtype in FLOATS


def arguments_of(call):
    return tree_leaves((call.args, dict(call.kwargs)))


def tensors_in(values):
    """A Quantized or a Sparse stands for its buffers."""
    found = []
    for value in tree_leaves(values):
        if isinstance(value, torch.nn.Module):
            found += list(value.buffers())
        elif isinstance(value, torch.Tensor):
            found.append(value)
    return found


def with_tensors(call, change):
    args, kwargs = tree_map_only(torch.Tensor, change, (call.args, dict(call.kwargs)))
    return call._replace(args=args, kwargs=kwargs)


def in_dtype(call, dtype):
    return with_tensors(call, lambda x: x.to(dtype) if is_float(x) else x)


def results_of(call, returned):
    """The tensors that a call returned, and then the gradients of those of its arguments that need one."""
    outputs = tensors_in(returned)
    leaves = [x for x in arguments_of(call) if is_float(x) and x.requires_grad]
    roots = [y for y in outputs if y.requires_grad]
    gradients = torch.autograd.grad(roots, leaves, [pattern(y) for y in roots]) if leaves else ()
    return [x.detach() for x in (*outputs, *gradients)]


def run(call):
    return results_of(call, call.run())


def in_float64(request):
    """PyTorch's outputs, with a way back to the request's tensors for their gradients."""
    wide = {name: x.double() if is_float(x) else x for name, x in request.tensors.items()}
    return request._replace(tensors=wide).run_pytorch()
