"""Starts `on_each_rank.py` and the benchmark under torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from on_each_rank import CHECKS

import warpsmith as ws

HERE = Path(__file__).parent
pytestmark = pytest.mark.heavy


def torchrun(ranks, *arguments, **variables):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", *arguments]
    env = os.environ | {"PYTHONPATH": f"{HERE.parent}{os.pathsep}{os.environ['PYTHONPATH']}", **variables}
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("kind", "ranks"), [("cpu", 2), ("cpu", 4), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (1, 2))]
)
def test_every_layer_equals_one_process(kind, ranks):
    if kind == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    output = torchrun(ranks, HERE / "on_each_rank.py", kind)
    assert [output.count(check.__name__) for check in CHECKS] == [ranks] * len(CHECKS)


@pytest.mark.slow
def test_the_benchmark():
    output = torchrun(2, "-m", "warpsmith.distributed", "--tokens", "8", CUDA_VISIBLE_DEVICES="")
    assert output.count("passed") == 6


def test_the_example():
    output = torchrun(2, HERE.parents[1] / "examples/distributed/layers.py", CUDA_VISIBLE_DEVICES="")
    assert [float(error) < 1e-5 for error in re.findall(r"off by (\d\.\de[-+]\d\d)", output)] == [True] * 4


def test_with_no_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ws.distributed.ColumnParallelLinear(torch.nn.Linear(4, 4))
