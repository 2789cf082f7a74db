"""The CUTLASS kernels. Each instantiation takes about a minute, so with no GPU there is one for each architecture."""

import sys

import pytest
import torch
from support import BF16, FP16, FP32, GPU_ARCH, Target, command, plan_of, route_of

from warpsmith.lessons import cutlass_kernel
from warpsmith.runtime.cuda import nvcc
from warpsmith.runtime.device import H100, KNOWN_GPUS

installed = pytest.mark.skipif(bool(cutlass_kernel.refusal() or nvcc.refusal(H100)), reason="needs CUTLASS and nvcc")
FACTORS = Target("meta").factors(4096, 4096, 4096)


@installed
@pytest.mark.parametrize(
    ("name", "arch", "instructions"),
    [
        ("stream_k", 90, ("HGMMA.64x256x16", "UTMALDG.3D.MULTICAST", "USETMAXREG")),
        ("ampere", 80, ("HMMA.16816", "LDGSTS")),
        ("blackwell", 100, ("UTCHMMA.2CTA",)),
    ],
)
@pytest.mark.slow
def test_it_compiles_to_its_instructions(name, arch, instructions):
    (binary,) = plan_of(*FACTORS, KNOWN_GPUS[arch], kernel=f"cutlass/{name}").binaries()
    assert [one for one in instructions if one not in binary.sass] == []
    assert (binary.spilled_bytes, binary.serialises_wgmma) == (0, False)


@installed
def test_only_tiles_and_clusters_need_a_compile(monkeypatch):
    built = set()
    monkeypatch.setattr(nvcc, "build", lambda text, *_: built.add(text) or nvcc.Built(b"", []))
    _, (kernel, config, _), problem, _, _ = route_of(*FACTORS, kernel="cutlass/stream_k")
    changes = kernel.variations(config)
    for change in changes:
        kernel.plan(problem, config._replace(**change), H100).binaries()
    assert {change["swizzle"] for change in changes if "swizzle" in change} == {1, 2, 4, 8}
    assert (len(changes), len(built)) == (28, 1)
    for one in kernel.configs(problem, H100):
        kernel.plan(problem, one, H100).binaries()
    assert len(built) == 6


@installed
def test_refusals_need_no_compile():
    with pytest.raises(NotImplementedError, match=r"tcgen05 needs sm_100 \(H100 is sm_90\)"):
        route_of(*FACTORS, kernel="cutlass/blackwell")
    with pytest.raises(NotImplementedError, match="multiples of 8"):
        route_of(*Target("meta").factors(35, 79, 19), kernel="cutlass/pingpong")
    with pytest.raises(ValueError, match=r"takes order from \['heuristic', 'm', 'n'\], not k"):
        route_of(*FACTORS, kernel="cutlass/cooperative:order=k")


def test_without_the_headers_they_are_listed_with_how_to_get_them(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTLASS_PATH", str(tmp_path))
    assert "holds no include/cutlass/cutlass.h" in command("list", "gemm").output
    (tmp_path / "include" / "cutlass").mkdir(parents=True)
    (tmp_path / "include" / "cutlass" / "cutlass.h").touch()
    assert cutlass_kernel.include_folder() == tmp_path / "include"
    monkeypatch.delenv("CUTLASS_PATH")
    monkeypatch.setitem(sys.modules, "cutlass_library", None)
    assert "pip install 'nvidia-cutlass" in command("list", "gemm").output


@installed
@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        *((name, BF16) for name in ("ampere", "specialised", "cooperative:order=n,swizzle=2", "pingpong")),
        *((f"stream_k:decomposition={mode}", BF16) for mode in ("heuristic", "data_parallel", "split_k", "stream_k")),
        ("ampere", FP32),
        ("pingpong", FP16),
    ],
    ids=str,
)
def test_results(kernel, dtype):
    if "ampere" not in kernel and GPU_ARCH != 90:
        pytest.skip("needs sm_90")
    gpu = Target("cuda", f"cutlass/{kernel}")
    for m, n, k in ((131, 264, 2056), (1, 8, 8), (2304, 2048, 1032)):
        a, b = gpu.factors(m, n, k, dtype=dtype)
        gpu.check(a, b)
        gpu.check(a, b, alpha=0.5, beta=-2, c=gpu.randn(m, n, dtype=dtype))
    assert torch.equal(gpu.gemm(a, b), gpu.gemm(a, b))
