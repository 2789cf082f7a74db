"""A user's `.py` file imports the modules beside it, whatever else this process has imported."""

import importlib
import sys

import pytest
import torch

import warpsmith as ws
from warpsmith.runtime import registry
from warpsmith.runtime.device import CPU

X = torch.zeros(2, 2)
KERNEL = "import helper\ndef run(x): return x + helper.VALUE\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "k.py"


def value(kernel):
    return ws.relu(X, kernel=str(kernel))[0, 0].item()


@pytest.mark.parametrize(
    "files",
    [
        {"k.py": KERNEL, "helper.py": "VALUE = %d"},
        {"k.py": "def run(x):\n    from helper import VALUE\n    return x + VALUE", "helper.py": "VALUE = %d"},
        {"k.py": KERNEL, "helper/__init__.py": "from .inner import VALUE", "helper/inner.py": "VALUE = %d"},
        {"k.py": KERNEL.replace("import", "from parts import"), "parts/helper.py": "VALUE = %d"},
        {"k.py": f"import sys\nsys.path.insert(0, __file__[:-4] + 'lib')\n{KERNEL}", "lib/helper.py": "VALUE = %d"},
    ],
    ids=["module", "late", "package", "namespace", "own path"],
)
def test_each_folder_has_its_own_modules(tmp_path, files):
    importlib.import_module("torch.utils.cpp_extension")  # which brings setuptools, and that extends the path
    path = list(sys.path)
    kernels = [
        write(tmp_path / str(i), {name: text.replace("%d", str(i)) for name, text in files.items()}) for i in (1, 2)
    ]
    assert [value(kernel) for kernel in kernels * 2] == [1, 2, 1, 2]
    assert (sys.path, "helper" in sys.modules) == (path, False)


def test_a_file_may_import_from_the_package_that_it_lies_in(tmp_path):
    text = "from .near import ONE\nfrom ..far import TENS\nimport kit.far\n"
    text += "def run(x): return x + ONE + TENS + kit.far.TENS"
    for tens in (10, 20):
        files = {"__init__.py": "", "far.py": f"TENS = {tens}", "ops/__init__.py": "", "ops/near.py": "ONE = 1"}
        write(tmp_path / str(tens) / "kit", files | {"ops/k.py": text})
        assert value(tmp_path / str(tens) / "kit/ops/k.py") == 1 + 2 * tens
    assert "kit" not in sys.modules


def test_the_programs_own_module_is_neither_used_nor_lost(tmp_path, monkeypatch):
    write(tmp_path / "program", {"helper.py": "VALUE = 1"})
    monkeypatch.syspath_prepend(tmp_path / "program")
    own = importlib.import_module("helper")
    assert value(write(tmp_path / "other", {"k.py": KERNEL, "helper.py": "VALUE = 2"})) == 2
    assert sys.modules.pop("helper") is own


def test_a_neighbour_does_not_hide_an_installed_package(tmp_path):
    kernel = "import torch, math\ndef run(x): return torch.full_like(x, math.floor(3.5))"
    assert value(write(tmp_path, {"k.py": kernel, "torch.py": "1 / 0", "math.py": "1 / 0"})) == 3


def test_an_edited_module_is_read_again(tmp_path):
    kernel = write(tmp_path, {"k.py": KERNEL})
    for number in (1, 2, 3):
        write(tmp_path, {"helper.py": f"VALUE = {number}"})
        assert value(kernel) == number


def test_a_spec_has_its_own_modules_too(tmp_path):
    text = "import torch\nSHAPE = {'n': 2}\ndef inputs(n):\n    import helper\n"
    text += "    return {'x': torch.full([n], helper.V)}\n"
    for number in (1.0, 2.0):
        path = write(
            tmp_path / str(number), {"k.py": f"{text}def reference(x): return x", "helper.py": f"V = {number}"}
        )
        spec = registry.find_spec(str(path))
        assert spec.make(spec.case((2,), "fp32"), CPU.place).kwargs["x"][0] == number
