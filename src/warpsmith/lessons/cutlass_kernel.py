"""The CUTLASS kernels: files with host code of their own, whose headers come from an optional package."""

import os
from pathlib import Path

from warpsmith.runtime.cuda.host import HostKernel
from warpsmith.runtime.device import Device
from warpsmith.runtime.files import package_folders


def include_folder() -> Path | None:
    """That of the checkout that CUTLASS_PATH names, or else of the `nvidia-cutlass` package."""
    if root := os.environ.get("CUTLASS_PATH"):
        folders = [Path(root, "include"), Path(root)]
    else:
        folders = [place / "source" / "include" for place in package_folders("cutlass_library")]
    return next((folder.resolve() for folder in folders if (folder / "cutlass" / "cutlass.h").is_file()), None)


def refusal() -> str | None:
    if include_folder():
        return None
    if root := os.environ.get("CUTLASS_PATH"):
        return f"CUTLASS_PATH is {root}, which holds no include/cutlass/cutlass.h"
    return "the CUTLASS headers are needed: pip install 'nvidia-cutlass>=4.2', which is the extra `cutlass`"


class CutlassKernel(HostKernel):
    def missing(self) -> str | None:
        return refusal()

    def compiler_refusal(self, device: Device) -> str | None:
        """A second build, for the emulator, would take another minute."""
        return (
            "it has its own host code, which runs only on a GPU"
            if device.emulated
            else super().compiler_refusal(device)
        )

    def flags(self) -> list[str]:
        return [*super().flags(), f"-I{include_folder()}"]
