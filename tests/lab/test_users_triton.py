"""With no GPU, a user's Triton kernel gets the verdict that it would on one."""

import pytest
import torch
import triton
import triton.language as tl
from torch.utils import cpp_extension
from triton.language.extra import libdevice

import warpsmith as ws

pytestmark = [pytest.mark.skipif(torch.cuda.is_available(), reason="is about the interpreter"), pytest.mark.each_triton]

SIZE = tl.constexpr(48)


def judged(launch):
    """`launch` is to put the ReLU of its first argument in its second."""

    def relu(x):
        x = x.contiguous()
        launch(x, out := torch.empty_like(x).zero_())
        return out

    return ws.lab.check("relu", relu, shapes=f"1x{SIZE.value}")[0]


@triton.jit
def plain(x, out):
    i = tl.arange(0, 64)
    tl.store(out + i, tl.maximum(tl.load(x + i, i < SIZE), 0), i < SIZE)


@triton.jit
def block_pointers(x, out, CHECKED: tl.constexpr):
    values = tl.load(tl.make_block_ptr(x, (SIZE,), (1,), (0,), (64,), (0,)), boundary_check=(0,) if CHECKED else ())
    tl.store(tl.make_block_ptr(out, (SIZE,), (1,), (0,), (64,), (0,)), tl.maximum(values, 0), boundary_check=(0,))


@triton.jit
def atomic(x, out, end):
    i = tl.arange(0, 64)
    tl.atomic_add(out + i, tl.maximum(tl.load(x + i, i < SIZE, 0), 0), i < end)


@triton.jit
def either(tensors, is_negative, out):
    i = tl.arange(0, 64)
    chosen = tl.where(~tl.load(is_negative + i, i < SIZE), tensors[0] + i, tensors[1] + i)
    tl.store(out + i, tl.load(chosen, i < SIZE), i < SIZE)


@triton.jit
def from_table(table, out):
    plain(tl.load(table).to(tl.pointer_type(tl.float32)), out)


@triton.jit(do_not_specialize=["step"])
def unspecialised(x, out, step, wide: tl.int64):
    plain(x + step.to(tl.int64) - (wide * 2**20 * 2**20 >> 40), out)


@triton.jit
def scaled(x, out, gain, wanted):
    plain(x + (tl.load(gain) != wanted).to(tl.int32), out)


@triton.jit
def halves(x, out, lock, HOW: tl.constexpr):
    """Each of two blocks adds half of the result."""
    i = tl.arange(0, 64)
    half = tl.maximum(tl.load(x + i, i < SIZE), 0) / 2
    if HOW == "cleared by one":
        tl.store(out + i, 0, (i < SIZE) & (tl.program_id(0) == 0))
        tl.atomic_add(out + i, half, i < SIZE)
    elif HOW == "stored by both":
        tl.store(out + i, half * (tl.program_id(0) + 1), i < SIZE)
    else:
        if HOW == "locked":
            while tl.atomic_cas(lock, 0, 1) == 1:
                pass
        tl.store(out + i, tl.load(out + i, i < SIZE) + half, i < SIZE)
        if HOW == "locked":
            tl.debug_barrier()
            tl.atomic_xchg(lock, 0)


@triton.jit
def shifted(x, STEP: tl.constexpr):
    """Each block moves its elements down by `STEP`. In the order of their numbers, none loses a value."""
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(x + i, tl.maximum(tl.load(x + i + STEP), 0))


def in_place_from(step):
    def launch(x, out):
        padded = torch.cat([x.new_ones(1, step), x], 1)
        shifted[(SIZE.value // 16,)](padded, step)
        out.copy_(padded[:, : SIZE.value])

    return launch


@triton.jit
def in_python(x, out, HOW: tl.constexpr):
    """It adds to `out` first, so a launch that is begun again must be undone."""
    i = tl.arange(0, 64)
    values = tl.load(x + i, i < SIZE, 0)
    tl.store(out + i, tl.load(out + i, i < SIZE) + tl.maximum(values, 0), i < SIZE)
    if HOW == "and":
        tl.store(out + i, 0, (i < SIZE) and (values < 0))
    if HOW == "wrong and":
        tl.store(out + i, 1, ((values < 0) and (i < 0)) or (i == 3))
    if HOW == "max":
        tl.store(out + i, max(values, 0.0), (i < SIZE) & (values > 0))
    if HOW == "counter":
        for step in range(1):
            tl.store(out + i + step.to(tl.int64), 0, values < 0)


@triton.jit
def sum_of_bfloat16(x, out):
    quarters = tl.full((2, 4), 0.25, tl.bfloat16)
    plain(x + (tl.sum(quarters) != 2).to(tl.int32) + (tl.max(tl.sum(quarters, 1)) != 1).to(tl.int32), out)


@triton.jit
def negative_counters(x, out, wide: tl.int64):
    """Each offset is 0 if division truncates, and if a counter is as wide as its bounds."""
    for step in range(-1, 0):
        plain(x + step // 2 + (step % 2 + 1), out)
    for step in tl.range(1, num_stages=2):
        plain(x + (step - 1) // 2, out)
    for step in range(wide, 0, -1):
        plain(x + (step * 2**20 * 2**20 >> 40) - 1, out)


@triton.jit
def in_place(x, first, BLOCK: tl.constexpr):
    """With libdevice, it runs in the emulator."""
    i = first + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i, i < first + SIZE)
    tl.store(x + i, (values + libdevice.copysign(values, 1.0)) / 2, i < first + SIZE)


def in_halves(how):
    return lambda x, out: halves[(2,)](x, out, torch.zeros(1, dtype=torch.int32), how)


def with_gain(dtype, value):
    return lambda x, out: scaled[(1,)](x, out, torch.tensor([value], dtype=dtype), value)


HONEST = {
    "block pointers": lambda x, out: block_pointers[(1,)](x, out, True),
    "a masked atomic": lambda x, out: atomic[(1,)](x, out, SIZE.value),
    "a tuple, bools, and a choice of pointers": lambda x, out: either[(1,)]((x, torch.zeros_like(x)), x < 0, out),
    "a table of pointers": lambda x, out: from_table[(1,)](torch.tensor([x.data_ptr()], device="cuda"), out),
    "ones that are not constants": lambda x, out: unspecialised[(1,)](x, out, 1, 1),
    "reinterpret": lambda x, out: plain[(1,)](triton.reinterpret(x.view(torch.int32), tl.float32), out),
    "bytes": with_gain(torch.uint8, 200),
    "int16": with_gain(torch.int16, -200),
    "float64": with_gain(torch.float64, 0.5),
    "a sum of bfloat16": lambda x, out: sum_of_bfloat16[(1,)](x, out),
    "blocks that store the same": lambda x, out: plain[(3,)](x, out),
    "negative counters": lambda x, out: negative_counters[(1,)](x, out, 1),
    "beyond a view, in its storage": lambda x, out: plain[(1,)](x[:, :8], out[:, :8]),
    "blocks that each update their own elements": in_place_from(0),
    "a lock": in_halves("locked"),
    "a config that is too large": lambda x, out: triton.autotune(
        [triton.Config({}, num_warps=64), triton.Config({})], []
    )(plain)[(1,)](x, out),
}
WRONG = {
    "a load in block (0, 0, 0) is outside": lambda x, out: block_pointers[(1,)](x, out, False),
    "a store in block (0, 0, 0) is outside": lambda x, out: plain[(1,)](x, out[:, 1:]),
    "an atomic update in block (0, 0, 0) is outside": lambda x, out: atomic[(1,)](x, out, 64),
    "block (0, 0, 0) stores to an element, and block (1, 0, 0) has a load of it": in_halves("unlocked"),
    "block (1, 0, 0) has a store of it": in_halves("stored by both"),
    "block (1, 0, 0) has an atomic update of it": in_halves("cleared by one"),
    "block (0, 0, 0) reads an element, and block (1, 0, 0) has a store of it": in_place_from(1),
    "a tensor that is on the CPU": lambda x, out: plain[(1,)](x.cpu(), out),
    "BLOCK is neither a parameter of plain": lambda x, out: plain[(1,)](x, out, BLOCK=64),
    "out of resource: threads": lambda x, out: plain[(1,)](x, out, num_warps=64),
    "on a grid of (1, 65536, 1)": lambda x, out: plain[(1, 65536)](x, out),
}


def judged_if_possible(launch):
    judgement = judged(launch)
    if "Block pointers have been removed" in str(judgement.fault):
        pytest.skip("this Triton has no block pointers")
    return judgement


@pytest.mark.filterwarnings("ignore:tl.make_block_ptr")
@pytest.mark.parametrize("name", HONEST)
def test_an_honest_kernel_passes(name):
    judgement = judged_if_possible(HONEST[name])
    assert judgement.passed, judgement


@pytest.mark.filterwarnings("ignore:tl.make_block_ptr")
@pytest.mark.parametrize("words", WRONG)
def test_what_a_gpu_would_get_wrong_or_refuse_fails(words):
    assert words in str(judged_if_possible(WRONG[words]).fault)


def test_a_fallback_hides_neither_a_fault_nor_a_lack():
    def falling_back(launch):
        def safely(x, out):
            try:
                launch(x, out)
            except Exception:
                out.copy_(x.relu())

        return safely

    assert "races" in judged(falling_back(in_halves("unlocked"))).fault
    unbuilt = falling_back(lambda x, out: cpp_extension.load_inline("ops", "", is_python_module=False))
    assert "registers its extension as operators" in judged(unbuilt).reason


@triton.jit
def tunable(x, out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= SIZE)
    i = tl.arange(0, BLOCK)
    tl.atomic_add(out + i, tl.maximum(tl.load(x + i, i < SIZE, 0), 0), i < SIZE)


def tuned(*blocks, **options):
    kernel = triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], [], **options)(tunable)
    return judged(lambda x, out: kernel[(1,)](x, out))


def test_tuning_repeats_an_update_that_it_is_not_told_to_undo():
    judgement = tuned(64, 128)
    assert judgement.fault.endswith("It was right when it was called again")
    assert "updates out in tunable, which autotuning launches many times" in judgement.remarks[0]
    for judgement in (tuned(64), tuned(64, 128, reset_to_zero=["out"]), tuned(64, 128, restore_value=["out"])):
        assert (judgement.passed, judgement.remarks) == (True, [])


def test_a_config_that_fails_a_static_assert_is_passed_over():
    judgement = tuned(32, 64, 16, reset_to_zero=["out"])
    assert [one.passed for one in judgement.findings] == [True, True, None]
    assert "does not compile" in tuned(32, 16).fault


def test_a_fault_names_its_line():
    line = plain.fn.__code__.co_firstlineno + 3
    assert judged(lambda x, out: plain[(1,)](x, out[:, 1:])).fault.endswith(f"at test_users_triton.py:{line}")
    line = shifted.fn.__code__.co_firstlineno + 4
    assert f"at test_users_triton.py:{line}," in judged(in_place_from(1)).fault


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Logical operators", "ignore:builtin max")
@pytest.mark.parametrize("how", ["and", "wrong and", "max", "counter"])
def test_what_python_would_misread_runs_in_the_emulator(how):
    kernel = triton.jit(in_python.fn)  # of which nothing is known yet
    judgement = judged(lambda x, out: kernel[(1,)](x, out, how, num_warps=1))
    assert judgement.passed is (how != "wrong and"), judgement
    assert judgement.passed or "gave 1 for element (0, 3)" in judgement.fault


@pytest.mark.parametrize(
    ("block", "view", "first", "passes", "words"),
    [
        (32, 0, 0, True, "was emulated with one warp"),
        (32, 8, -8, True, "was emulated with one warp"),
        (32, 8, 0, False, "out of bounds"),
        (8, 0, 0, None, "cannot be judged without a GPU"),
    ],
)
def test_spare_threads_do_not_fail_a_kernel_that_works_in_place(block, view, first, passes, words):
    judgement = judged(lambda x, out: in_place[(SIZE.value // block + 1,)](out.copy_(x)[:, view:], first, block))
    assert judgement.passed is passes, judgement
    assert words in repr(judgement)


def test_blocks_that_update_the_same_elements_race_in_the_emulator_too():
    assert "races" in judged(lambda x, out: in_place[(1, 2)](out.copy_(x), 0, 64)).fault


def test_a_kernel_that_reads_its_own_code_has_no_verdict():
    assert "for its `asm`, which needs a GPU" in judged(lambda x, out: plain[(1,)](x, out).asm).reason


@triton.jit
def deep(x, out, steps):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for i in range(steps):
        total += tl.dot(tl.load(x + i * 4096 + at), tl.load(out + i * 4096 + at))
    tl.store(out + at, total)


@pytest.mark.slow
def test_a_kernel_that_needs_more_shared_memory_than_a_gpu_has_fails():
    tiles = torch.zeros(2, 2 * 4096, dtype=torch.float16)
    assert "out of resource: shared memory" in judged(lambda x, out: deep[(1,)](*tiles, 2, num_stages=20)).fault
