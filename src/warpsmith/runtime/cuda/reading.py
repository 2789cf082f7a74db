"""Tells which form a user's CUDA file has."""

from pathlib import Path

from warpsmith.runtime import files
from warpsmith.runtime.cuda.called import CalledKernel
from warpsmith.runtime.cuda.host import HostKernel
from warpsmith.runtime.cuda.kernel import CudaKernel
from warpsmith.runtime.cuda.source import Source, is_in_our_form, without_comments
from warpsmith.runtime.kernel import DeclaredKernel


def read(op: str, name: str) -> DeclaredKernel:
    file, call = files.split_call(name)
    text = files.read_text(Path(file))
    if call or not is_in_our_form(without_comments(text)):
        return CalledKernel(op, name, text)
    source = Source(Path(file).resolve(), text)
    return (HostKernel if source.has_host_code else CudaKernel)(op, name, source)
