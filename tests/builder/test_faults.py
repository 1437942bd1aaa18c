"""Processes, and all that can go wrong around a build."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from support import languages, processes

import torch_tvm_ops as tto
from torch_tvm_ops.__main__ import main
from torch_tvm_ops.builder import cache, locate, runtime, runtime_build, staging

ADD = """
x = torch.ones(3)
print(torch.ops.tvm.vector_add(x, x).sum().item(), sys.modules["torch_tvm_ops.builder.recipe"].builds_made.total())
"""


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A cache with the runtime in it, and no op."""
    family, root = runtime.path().parents[1], tmp_path / "cache"
    (root / "builds").mkdir(0o700, parents=True)
    shutil.copytree(family, root / "builds" / family.name)
    monkeypatch.setenv("TORCH_TVM_OPS_CACHE_DIR", str(root))
    return root


def test_import_is_lazy_and_a_warm_cache_needs_no_compiler(empty_cache, tmp_path):
    slow = ("tvm", "tvm_ffi", "cutlass", "triton", "torch._dynamo", "sympy")
    report = f"print([m for m in {slow} if m in sys.modules])"
    assert processes.run(report + ADD, tmp_path) == "[]\n6.0 1"
    assert processes.run(ADD + report, tmp_path, PATH="") == "6.0 0\n[]"


def test_eight_processes_make_one_build(empty_cache, tmp_path):
    racing = [processes.start(ADD, tmp_path) for _ in range(8)]
    assert sorted(map(processes.finish, racing)) == ["6.0 0"] * 7 + ["6.0 1"]


def _stalled_build(tmp_path, code):
    """A process whose compiler has started, and hangs while the file `stall` exists."""
    compiler, stall, started = tmp_path / "cxx", tmp_path / "stall", tmp_path / "started"
    compiler.write_text(
        f'#!/bin/sh\ntouch {started}\nfor i in $(seq 600); do [ -e {stall} ] || break; sleep 0.1; done\nexec {locate.cxx()[0]} "$@"'
    )
    compiler.chmod(0o755)
    stall.touch()
    process = processes.start(code, tmp_path, CXX=compiler)
    while not started.exists():
        assert process.poll() is None
        time.sleep(0.05)
    return process, stall


def test_a_killed_build_leaves_no_lock(empty_cache, tmp_path):
    process, stall = _stalled_build(tmp_path, ADD)
    process.kill()
    process.communicate()
    assert processes.run(ADD, tmp_path) == "6.0 1"
    stall.unlink()
    assert not list(empty_cache.rglob(".staging-*"))


def test_ctrl_c_during_a_build_leaves_the_next_call_working(empty_cache, tmp_path):
    code = f"""
import os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    torch.ops.tvm.vector_add(torch.ones(3), torch.ones(3))
except KeyboardInterrupt:
    os.remove("{tmp_path}/stall")
"""
    process, _ = _stalled_build(tmp_path, code + ADD)
    process.send_signal(signal.SIGINT)
    assert processes.finish(process) == "6.0 1"


@pytest.mark.parametrize(
    "code",
    [
        "try: runtime.path()\nexcept KeyboardInterrupt: pass",
        "runtime.start_building()\ntry: runtime.load()\nexcept KeyboardInterrupt: pass",
    ],
    ids=["in a call", "in the background"],
)
def test_ctrl_c_ends_all_the_compilers_of_the_runtime(code, tmp_path):
    compiler, running = tmp_path / "cxx", tmp_path / "running"
    compiler.write_text(f"#!/bin/sh\nexec flock --shared {running} sh -c 'echo >> {running}; sleep 100'")
    compiler.chmod(0o755)
    running.touch()
    start = """
import signal
from torch_tvm_ops.builder import process, runtime
signal.signal(signal.SIGINT, signal.default_int_handler)
process.processors = lambda: 16  # so that each file has a compiler
"""
    process = processes.start(
        start + code, tmp_path, CXX=compiler, TORCH_TVM_OPS_CACHE_DIR=tmp_path / "cache"
    )
    while len(running.read_text()) < len(runtime_build._CORE) + 1:  # and gradient.cc
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=50)
    assert subprocess.run(["flock", "--wait", "10", running, "true"]).returncode == 0


@pytest.mark.parametrize(
    ("output", "is_kept"),
    [
        ("gradient.cc:12:3: error: 'Node' has no member", True),
        pytest.param(
            "node.h:1:1: warning: old\n" * 500 + "node.h:2:1: error: gone", True, id="after warnings"
        ),
        ("gradient.cc:3:10: fatal error: node.h: No such file or directory", True),
        ("c++: fatal error: Killed signal terminated program cc1plus", False),
        ("node.h:12:3: warning: deprecated\nc++: fatal error: Killed signal terminated program", False),
        ("gradient.cc:310:1: fatal error: error writing to -: Broken pipe", False),
    ],
)
def test_the_runtime_does_without_its_node_only_if_that_cannot_compile(
    output, is_kept, tmp_path, monkeypatch
):
    compiler = tmp_path / "cxx"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *gradient.cc*) echo "{output}"; exit 1;; *-shared*) touch runtime.so;; esac'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TORCH_TVM_OPS_CACHE_DIR", str(tmp_path / "cache"))
    with contextlib.nullcontext() if is_kept else pytest.raises(tto.CompileError, match=re.escape(output)):
        runtime_build.whole()
    assert runtime_build.is_built() == is_kept


@pytest.mark.parametrize("file", ["op.so", "entry.json"])
def test_a_truncated_entry_is_built_again(file, empty_cache, name):
    x = torch.ones(2)
    path = tto.tvm_op(name, languages.square).build(x).path.with_name(file)
    path.write_bytes(path.read_bytes()[:100])
    assert tto.tvm_op(name, languages.square)(x + 1).tolist() == [4, 4]


def test_a_full_disk_is_reported_and_the_next_call_works(empty_cache, name, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    op = tto.tvm_op(name, languages.square)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        with pytest.raises(tto.CompileError, match=r"No space left.*TORCH_TVM_OPS_CACHE_DIR"):
            op(torch.ones(2))
    assert op(torch.ones(2)).tolist() == [1, 1] and not list(empty_cache.rglob(".staging-*"))


@pytest.mark.parametrize("fault", ["cannot be created", "others can write"])
def test_an_unusable_cache_folder_warns_and_works(fault, empty_cache, name, monkeypatch):
    if fault == "others can write":
        (empty_cache / "builds").chmod(0o777)
    else:
        (empty_cache / "file").touch()
        monkeypatch.setenv("TORCH_TVM_OPS_CACHE_DIR", str(empty_cache / "file/cache"))
    with pytest.warns(UserWarning, match=fault):
        build = tto.tvm_op(name, languages.square).build(torch.ones(2))
    assert build.path.exists() and empty_cache not in build.path.parents


def test_the_cache_is_private_and_bounded(tmp_path, name, monkeypatch):
    monkeypatch.setenv("TORCH_TVM_OPS_CACHE_DIR", str(tmp_path / "new"))
    monkeypatch.setenv("TORCH_TVM_OPS_CACHE_LIMIT", "100K")
    monkeypatch.setattr(cache, "_PRUNE_EVERY_SECONDS", -1)
    op = tto.tvm_op(name, languages.square, specialize="n")
    paths = [op.build(torch.ones(n)).path for n in range(1, 12)]
    assert sum(size for _, size, _ in cache.usage()) <= 100 << 10
    assert paths[-1].exists() and not paths[0].exists()
    assert (tmp_path / "new/builds").stat().st_mode & 0o077 == 0


def test_out_of_memory_in_a_call(device, name):
    text = """
    @R.function
    def f(x: R.Tensor((1,), "float32"), k: T.int64):
        return R.sum(R.sort(R.broadcast_to(x, (k,)) + R.const(1.0)))
    """
    op, x = tto.tvm_op(name, text), torch.ones(1, device=device)
    with pytest.raises(torch.OutOfMemoryError if device == "cuda" else RuntimeError, match="memory"):
        op(x, 2**50)
    assert op(x, 3) == 6


def test_an_unsupported_tvm_ffi_is_refused(name, monkeypatch):
    monkeypatch.setattr(locate, "version", lambda distribution: "0.1.16")
    with pytest.raises(tto.CompileError, match=r"apache-tvm-ffi 0\.1\.16 is not supported.*pip install"):
        tto.tvm_op(name, languages.square)


@pytest.mark.gpu
def test_a_child_forked_after_import_can_use_cuda(tmp_path):
    code = """
    import os
    if os.fork() == 0:
        x = torch.ones(3, device="cuda")
        print(torch.ops.tvm.vector_add(x, x).sum().item(), flush=True)
        os._exit(0)
    os.wait()
    """
    assert processes.run(code, tmp_path) == "6.0"


def test_the_command_line(empty_cache, capsys, monkeypatch):
    def run(*arguments):
        return main(arguments), "".join(capsys.readouterr())

    (empty_cache / "mine.txt").touch()
    assert run("prebuild") == (0, f"{runtime.path()}\n")
    status, report = run("doctor")
    assert status == 0 and "right on" in report
    assert "freed 0.0 MiB" in run("cache", "prune", "--max-size", "1G")[1]
    assert " 0 entries" in run("cache", "clear")[1] and (empty_cache / "mine.txt").exists()
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    status, report = run("doctor")
    assert status == 1 and "apt install g++" in report
    assert run("prebuild")[0] == 1


@pytest.mark.parametrize("flock", ["missing", "local to each node"])
def test_the_cache_needs_no_working_lock(flock, empty_cache, monkeypatch):
    def no_lock(*_):
        if flock == "missing":
            raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    def write(folder):
        (folder / "code").write_text("same")
        return {}

    def overtaken(folder):
        """Meanwhile the cache is cleared, and another machine makes the same build."""
        write(folder)
        with monkeypatch.context() as patch:
            patch.setattr(staging, "_machine", lambda: "another")
            cache.prune(0)
            inodes.append((cache.obtain("key", write).folder / "code").stat().st_ino)
        return {}

    inodes = []
    monkeypatch.setattr(fcntl, "flock", no_lock)
    entry = cache.obtain("key", overtaken)
    assert entry.is_intact() and inodes == [(entry.folder / "code").stat().st_ino]
    assert cache.prune(0) and not cache.usage()


def test_another_machines_staging_folder_goes_only_when_it_is_old(tmp_path):
    (folder := tmp_path / ".staging-another.1.a").mkdir()
    assert staging.sweep(tmp_path) and folder.exists()
    os.utime(folder, (0, 0))
    assert not staging.sweep(tmp_path) and not folder.exists()


def test_a_thread_builds_after_the_main_one_has_returned(empty_cache, tmp_path):
    code = """
    import threading

    def serve():
        threading.main_thread().join()
        print(tto.vector_add.build(torch.empty(64), torch.empty(64), arch="sm_90").arch)

    threading.Thread(target=serve).start()
    """
    assert processes.run(code, tmp_path) == "sm_90"
