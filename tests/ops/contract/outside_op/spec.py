"""The spec of the op outside the package, where the registry looks for it."""

from outside_op import outside_product, product, product_request
from warpsmith.ops._spec.base import matrix_spec, public
from warpsmith.ops._spec.bounds import FLOAT32, rounded
from warpsmith.runtime.spec import Call


def inputs(case, normal):
    return Call(product, (normal(case.rows, case.cols), normal(case.rows, case.cols)), {"alpha": 0.5})


def reference(request):
    x, y, alpha = request.arguments.values()
    value = alpha * x.double() * y.double()
    yield rounded((...,), value, 2 * FLOAT32 * value.abs(), x.dtype)


OUTSIDE_PRODUCT = matrix_spec(
    op=outside_product, summary="alpha * x * y", **public(product, product_request), inputs=inputs, reference=reference
)
