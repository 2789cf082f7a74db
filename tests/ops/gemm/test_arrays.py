"""NumPy and DLPack arrays go in, and the same kind comes out."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

import warpsmith as ws
from warpsmith.runtime.dispatch import strict

RANDOM = np.random.default_rng(0)
A, B = (RANDOM.integers(-4, 5, shape).astype(np.float32) for shape in [(24, 32), (32, 40)])  # sums are exact


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda x: x[::-1],
        lambda x: x.astype(">f4"),
        lambda x: np.broadcast_to(x[0], x.shape),
    ],
    ids=["column-major", "reversed", "big-endian", "read-only"],
)
@pytest.mark.filterwarnings("error")
def test_numpy(device, view):
    result = ws.gemm(view(A), B)
    assert isinstance(result, np.ndarray)
    np.testing.assert_array_equal(result, view(A) @ B)


def test_numpy_options(device):
    out = np.full((24, 40), np.nan, np.float16)[::-1]
    assert ws.gemm(A, B, alpha=np.float32(2), out=out) is out
    np.testing.assert_array_equal(out, 2 * A @ B)
    assert ws.gemm(A, B, out_dtype=np.float16).dtype == np.float16
    np.testing.assert_array_equal(ws.linear(A, B.T, B[0], activation="relu"), np.maximum(A @ B + B[0], 0))
    with pytest.raises(ValueError, match="read-only"):
        ws.gemm(A, B, out=np.broadcast_to(np.float32(0), (24, 40)))


def test_numpy_joins_a_tensor_on_its_device(device):
    result = ws.gemm(A, torch.from_numpy(B).to(device.place))
    assert result.device.type == device.place
    np.testing.assert_array_equal(result.cpu(), A @ B)


class Foreign:
    """The least that a DLPack library offers."""

    def __init__(self, tensor):
        self.tensor = tensor
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(array):
        return Foreign(torch.from_dlpack(array))


def test_dlpack_arrays_are_not_copied(device):
    a, b, out = (Foreign(torch.tensor(x, device=device.place)) for x in (A, B, 0 * A @ B))
    np.testing.assert_array_equal(ws.gemm(a, b).tensor.cpu(), A @ B)
    assert ws.gemm(a, b, out=out) is out
    np.testing.assert_array_equal(out.tensor.cpu(), A @ B)
    assert ws.explain(ws.gemm, a, b).copies == ()


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize("name", ["cupy", "jax.numpy"])
def test_cupy_and_jax(name, monkeypatch):
    """In a process of its own: a thread of JAX's goes on synchronising, which would break a later test's capture."""
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        pytest.skip(f"needs {name}")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        child.submit(assert_takes_arrays_of, name).result()


def assert_takes_arrays_of(name):
    library = importlib.import_module(name)
    a, b = library.asarray(A), library.asarray(B)
    with strict():
        result = ws.gemm(a, b)
    assert type(result) is type(a)
    assert result.tolist() == (A @ B).tolist()
    assert ws.explain(ws.gemm, a, b).kernel is not None
