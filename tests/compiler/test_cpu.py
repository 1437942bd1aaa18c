"""The CPU's rules: ragged edges, threads, and instruction sets."""

import mmap
import re
import zipfile

import pytest
import torch
import torch.nn.functional as F
from support import processes
from support.traced import assert_like_eager, assert_same, of_tensors

import torch_tvm_ops as tto
from torch_tvm_ops.spec.target import CPUS, Target

pytestmark = pytest.mark.usefixtures("quick_linker")


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def many_patterns(x):
    return (
        F.gelu(x) + x[0], x.softmax(1), x.softmax(0), x.float().sum(0), x.amax(), x.argmax(1), x.T.contiguous(),
        x.float().cumsum(0), x.float().cumsum(1), x[:, ::2].flip(1) * 2, F.pad(x, (3, 2)),
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_edge_of_a_vector_a_tile_and_a_task(name, dtype, threads):
    threads(3)
    op = of_tensors(name, many_patterns)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    for shape in ((9, 15), (33, 16), (8, 17), (41, 1041), (531, 519)):
        assert_like_eager(op, many_patterns, torch.randn(shape).to(dtype), atol=tolerance, rtol=tolerance)


def test_remainders_and_joins_along_the_last_axis(name):
    def moved(x):
        return (
            x.roll(5, 1),
            x.repeat(1, 3),
            x.flatten().roll(-7) * 2,
            torch.cat([x, x + 1]),
            x.T.flatten()[3:] + 1,
        )

    op = of_tensors(name, moved)
    for shape in ((3, 7), (5, 16), (4, 37), (33, 2100)):
        assert_like_eager(op, moved, torch.randn(shape), atol=0, rtol=0)


def test_kernels_run_on_a_small_stack(tmp_path):
    code = """
    import threading
    from support.traced import of_tensors
    op, x = of_tensors("small", lambda x: x.softmax(1)), torch.randn(64, 300).bfloat16()
    (expected,), results = op(x), []
    threading.stack_size(128 * 1024)
    thread = threading.Thread(target=lambda: results.extend(op(x)))
    thread.start()
    thread.join()
    print(torch.equal(*results, expected))
    """
    assert processes.run_preloaded(code, tmp_path) == "True"


def test_no_access_leaves_a_tensor(name, tmp_path):
    """Each tensor ends, or starts, at a page that cannot be touched."""
    code = f"""
    import ctypes, mmap
    from support.traced import assert_like_eager, of_tensors
    from test_cpu import many_patterns
    memory = mmap.mmap(-1, 4 * {mmap.PAGESIZE})
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    for page in (0, 3):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.data_ptr() + page * {mmap.PAGESIZE}), {mmap.PAGESIZE}, 0)
    usable = whole[{mmap.PAGESIZE} : 3 * {mmap.PAGESIZE}].view(torch.float32).normal_()
    op = of_tensors("edges", many_patterns)
    for x in (usable[:12 * 21], usable[-12 * 21:]):
        assert_like_eager(op, many_patterns, x.view(12, 21), atol=1e-4, rtol=1e-4)
    print("done")
    """
    assert processes.run_preloaded(code, tmp_path) == "done"


def test_long_sums_are_accurate_and_the_same_with_any_number_of_threads(name, threads):
    def sums(x):
        return x.sum(), x.sum(0), x.sum(1), x.view(2, -1).var(1)

    op, x, results = of_tensors(name, sums), torch.rand(2**17, 24) + 100, []
    for count in (1, 2, 5):
        threads(count)
        results.append(op(x))
    assert_same(results[1:], [results[0]] * 2, atol=0, rtol=0)
    assert_same(results[0], [exact.float() for exact in sums(x.double())], atol=0, rtol=2e-6)


def test_large_calls_use_torchs_threads_and_small_ones_stay_on_one(name):
    op = of_tensors(name, torch.exp).op
    for size, is_shared in ((1000, False), (10**6, True)):
        tasks, least = re.search(
            r"tasks +(\d+).* at least (\d+)", op.build([torch.empty(size)]).explain()
        ).groups()
        assert (int(tasks) > int(least)) == is_shared


def test_a_fault_in_another_thread_is_raised(name, threads):
    threads(2)
    op, positions = of_tensors(name, lambda x, at: x[at]), torch.zeros(10**6, dtype=torch.int64)
    positions[-1] = 5
    with pytest.raises(IndexError, match="out of bounds"):
        op(torch.ones(5), positions)


def test_threads_are_torchs_own_and_survive_a_fork(tmp_path):
    code = """
    import os
    from support.traced import of_tensors
    op, x = of_tensors("forked", lambda x: x.softmax(1)), torch.randn(512, 1024)
    torch.set_num_threads(1)
    (expected,), alone = op(x), len(os.listdir("/proc/self/task"))
    torch.set_num_threads(3)
    before = len(os.listdir("/proc/self/task"))
    op(x)
    ours = len(os.listdir("/proc/self/task"))
    x.softmax(1)
    print(ours - before, len(os.listdir("/proc/self/task")) - ours)
    loader = torch.utils.data.DataLoader(
        [x] * 2, num_workers=2, collate_fn=lambda batch: op(batch[0])[0], multiprocessing_context="fork", timeout=60
    )
    assert all(torch.equal(result, expected) for result in loader)
    """
    assert processes.run(code, tmp_path) == "2 0"


@pytest.mark.skipif(Target.of(torch.device("cpu")).arch == "cpu", reason="needs AVX2")
def test_a_machine_never_runs_code_whose_instructions_it_lacks(name, tmp_path):
    op, x = of_tensors(name, torch.exp).op, torch.randn(100)
    assert op.build([x]).target.arch != "cpu" == op.build([x]).arch
    assert len({op.build([x], arch=arch).variant.library for arch in CPUS}) == len(CPUS)
    tto.save(tmp_path / "own.tto", op.build([x], arch="cpu_avx512"))
    tto.save(tmp_path / "generic.tto", op.build([x], arch="cpu"))
    assert b"avx" not in zipfile.ZipFile(tmp_path / "generic.tto").read("manifest.json")
    code = f"""
    (op,), x = tto.load({str(tmp_path / "own.tto")!r}).values(), torch.randn(100)
    torch.testing.assert_close(op([x]), [x.exp()])
    print(op.build([x]).target.arch)
    """
    assert processes.run(code, tmp_path, ATEN_CPU_CAPABILITY="default") == "cpu"


COLLATZ = """
@T.prim_func
def main(x: T.Buffer(("n",), "int64"), steps: T.Buffer(("n",), "int64")):
    n = T.int32()
    for i in range(n):
        assert x[i] > 0, "it must be positive"
        v = x[i]
        steps[i] = 0
        while v != 1:
            v = T.Select(v % 2 == 0, v // 2, 3 * v + 1)
            steps[i] += 1
"""


def test_threads_share_loops_that_run_as_written(name, threads):
    op, x = tto.tvm_op(name, COLLATZ), torch.arange(1, 20_001)
    alone = op(x)
    threads(3)
    assert torch.equal(op(x), alone) and alone[26] == 111 and "tasks" in op.build(x).explain()
    with pytest.raises(RuntimeError, match="must be positive"):
        op(x.flip(0) - 1)
