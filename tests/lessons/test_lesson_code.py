"""What the lessons compile to, read with no GPU; and that Python reads their launches as C++ does."""

import struct

import pytest
from support import lessons

from warpsmith.lessons.catalogue import COURSES
from warpsmith.runtime import registry
from warpsmith.runtime.arguments import parameter_codes, split
from warpsmith.runtime.cuda import nvrtc
from warpsmith.runtime.device import H100, KNOWN_GPUS, NOWHERE
from warpsmith.runtime.emulator import toolchain
from warpsmith.runtime.program import check_fit

WGMMA = ("HGMMA", "UTMALDG", "UTMASTG", "SYNCS")
INSTRUCTIONS = {
    ("gemm", "vector"): ("LDG.E.128", "LDS.128"),
    ("gemm", "double_buffer"): ("LDG.E.128", "LDS.128", "FFMA"),
    ("gemm", "wmma"): ("HMMA",),
    ("gemm", "wmma_tiles"): ("HMMA", "STS.128"),
    ("gemm", "wmma_buffered"): ("HMMA", "STS.128"),
    ("gemm", "cp_async"): ("HMMA", "LDGSTS"),
    ("gemm", "mma"): ("HMMA.16816", "LDSM.16.MT88.4", "LDGSTS"),
    ("gemm", "pipeline"): ("HMMA.16816", "LDSM.16.M88.4", "LDGSTS"),
    ("gemm", "tma_wgmma"): WGMMA,
    ("gemm", "specialised"): (*WGMMA, "USETMAXREG"),
    ("gemm", "persistent"): (*WGMMA, "USETMAXREG"),
    ("gemm", "pingpong"): (*WGMMA, "USETMAXREG"),
    ("gemm", "cluster"): (*WGMMA, "UTMALDG.2D.MULTICAST", "UCGABAR_WAIT"),
    ("gemm", "stream_k"): (*WGMMA, "MEMBAR.SC.GPU"),
    ("gemm", "fp8"): ("QGMMA.64x128x32.F32.E4M3", "UTMALDG"),
    ("add", "float4"): ("LDG.E.128", "STG.E.128"),
    ("gelu", "vector"): ("LDG.E.128", "STG.E.128"),
    ("softmax", "shuffles"): ("SHFL.BFLY",),
    ("softmax", "cluster"): ("UCGABAR_WAIT", "LDGSTS"),
    ("attention", "tensor_cores"): ("HMMA.16816", "LDGSTS", "MUFU.EX2"),
}
LESSONS = [(lesson.ops[0], lesson.name) for course in COURSES.values() for lesson in course]


def plans(op, name, gpu, every_config=False, every_dtype=False):
    spec, kernel = registry.find_spec(op), registry.find_kernel(op, name)
    dtypes = [dtype for dtype in dict.fromkeys([*spec.default_dtypes, *spec.dtypes]) if kernel.suits(dtype)]
    for dtype in dtypes if every_dtype else dtypes[:1]:
        call = spec.make(spec.case(spec.default_shapes[0], dtype), NOWHERE).using(name)
        try:
            _, choice, problem, _, _ = spec.route(call, gpu)
        except NotImplementedError as refusal:
            assert f"{gpu.name} is sm_{gpu.arch}" in str(refusal)  # noqa: PT017
            continue
        for config in kernel.configs(problem, gpu) if every_config else [choice.config]:
            yield kernel.plan(problem, config, gpu), config == choice.config


def compiled(plan, gpu):
    for launch, binary in zip(plan.launches, plan.binaries(), strict=True):
        assert binary.parameter_bytes == [*map(struct.calcsize, parameter_codes(split(launch.arguments, [])))]
        check_fit(launch, binary, gpu)
    return binary


@pytest.mark.parametrize(("op", "name"), LESSONS)
@pytest.mark.slow
def test_on_an_h100(op, name, request):
    every_config = request.config.getoption("--every-config")
    found = list(plans(op, f"lesson/{name}", H100, every_config, every_dtype=True))
    assert found
    for plan, is_default in found:
        binary = compiled(plan, H100)
        assert not binary.serialises_wgmma
        assert not (is_default and binary.spilled_bytes)
    assert [one for one in INSTRUCTIONS.get((op, name), ()) if one not in binary.sass] == []


@pytest.mark.parametrize(("op", "name"), LESSONS)
@pytest.mark.slow
def test_on_other_gpus(op, name, request):
    """The oldest, the one that the courses aim at, and the newest; or all of them."""
    for arch in KNOWN_GPUS if request.config.getoption("--every-config") else (75, 80, 120):
        for plan, _ in plans(op, f"lesson/{name}", KNOWN_GPUS[arch]):
            assert compiled(plan, KNOWN_GPUS[arch]).cubin


@pytest.mark.each_triton
@pytest.mark.parametrize("name", ["lesson/wmma", "lesson/pipeline"])
def test_with_the_cuda_headers_of_this_triton(name):
    ((plan, _),) = plans("gemm", name, H100)
    assert compiled(plan, H100).matrix_instruction.startswith("HMMA")


@pytest.mark.parametrize("course", COURSES)
def test_cpp_agrees_on_every_launch(course, tmp_path):
    """All the files of a course go into one program, as they would in a C++ user's."""
    kernels = {lesson.file: registry.find_kernel(lesson.ops[0], f"lesson/{lesson.name}") for lesson in COURSES[course]}
    headers = dict.fromkeys(
        line for one in kernels.values() for line in one.source.text.splitlines() if "#include" in line
    )
    parts = list(headers)
    for i, source in enumerate(one.source for one in kernels.values()):
        parts.append(f"namespace lesson_{i} {{\n{source.text}")
        function = "launch<half>" if "T>\nconstexpr Launch" in source.text else "launch"
        for sizes in ((4096, 512, 2048, 128), (35, 79, 19, 96), (1000, 8, 4000, 64)):
            sizes = sizes[: len(source.launch.sizes)]
            found = source.launch(sizes, H100, source.constants({}, {"T": registry.find_spec("gemm").dtypes["fp16"]}))
            call = f"{function}({', '.join(map(str, sizes))}, Gpu{{90, {H100.sms}, {H100.shared_bytes}}})"
            if isinstance(found, str):
                parts.append(f"static_assert({call}.refusal);")
                continue
            fields = {
                f"{name}.{axis}": getattr(found, name)[j] for name in ("grid", "block") for j, axis in enumerate("xyz")
            }
            fields |= {name: getattr(found, name) for name in ("shared", "workspace", "zeroed")}
            parts += [f"static_assert({call}.{field} == {value});" for field, value in fields.items()]
        parts.append("}")
    text = "\n".join([*parts, "__global__ void nothing() {}"])
    assert nvrtc.compile_cuda(text, tmp_path.parent.parent / "course.cu", "nothing", H100).cubin


def test_every_file_is_a_lesson_that_says_what_it_changes():
    for course, members in COURSES.items():
        sources = {registry.find_kernel(lesson.ops[0], f"lesson/{lesson.name}").source for lesson in members}
        folder = next(iter(sources)).path.parent
        assert (folder.name, {source.path for source in sources}) == (course, set(folder.glob("*.cu")))
        assert all("// Change:" in source.text and "// Left:" in source.text for source in sources)


def test_without_gcc_the_emulator_says_how_to_get_it(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "install your system's g++" in toolchain.refusal.__wrapped__()
    assert lessons("add")  # and the lessons are still listed
