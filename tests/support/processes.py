"""Python in a process of its own."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
TIMEOUT = 600
# A short process would spend much of its time in the garbage collector, while importing and at exit.
PREAMBLE = """\
import atexit, gc
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
import sys, torch
import torch_tvm_ops as tto
"""


def _write_script(code, folder, environment):
    """Returns its path, and the variables that it runs with."""
    script = Path(folder) / f"script{len(list(Path(folder).glob('script*.py')))}.py"
    script.write_text(PREAMBLE + textwrap.dedent(code))
    # The script may import the file of the test that runs it.
    test_file = ROOT / os.environ.get("PYTEST_CURRENT_TEST", "tests/conftest.py").partition("::")[0]
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [ROOT, ROOT / "tests", test_file.parent, *inherited]
    return script, {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        **{k: str(v) for k, v in environment.items()},
    }


def start(code, folder, **environment):
    script, variables = _write_script(code, folder, environment)
    return subprocess.Popen(
        [sys.executable, script], env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process):
    out, err = process.communicate(timeout=TIMEOUT)
    assert process.returncode == 0, err
    return out.strip()


def run(code, folder, **environment):
    return finish(start(code, folder, **environment))


def run_preloaded(code, folder, **environment):
    """As `run`, but five seconds sooner, for a script that is not about imports or about its exit. It is forked
    from a process that has imported torch's compilers and TVM, and nothing of ours. So a variable that those
    read on import has no effect."""
    if torch.cuda.is_available():  # A child of a process that has imported TVM cannot use CUDA.
        return run(code, folder, **environment)
    script, variables = _write_script(code, folder, environment)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._inductor.compile_fx", "tvm"])
    child = context.Process(target=_execute, args=(script, variables))
    child.start()
    child.join(TIMEOUT)
    if child.is_alive():
        child.kill()
        raise TimeoutError(script)
    assert child.exitcode == 0, script.with_suffix(".err").read_text()
    return script.with_suffix(".out").read_text().strip()


def _execute(script, variables):
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(script.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = variables["PYTHONPATH"].split(os.pathsep)
    runpy.run_path(str(script), run_name="__main__")


# The folders stay on the path, but nothing of theirs can be imported, or be found mapped afterwards.
TORCH_ALONE = """\
import atexit, gc, sys
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
sys.modules.update(dict.fromkeys(["torch_tvm_ops", "tvm", "tvm_ffi", "cutlass"]))
import torch
{code}
mapped = open("/proc/self/maps").read()
assert not [name for name in ("/tvm_ffi/", "/tvm/lib/", "/nvidia_cutlass_dsl/", "/runtime.so", "/op.so") if name in mapped]
"""


def run_with_torch_alone(code, **environment):
    script = TORCH_ALONE.format(code=textwrap.dedent(code))
    variables = os.environ | {"PATH": ""} | {k: str(v) for k, v in environment.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return finish(subprocess.Popen([sys.executable, "-c", script], env=variables, text=True, **pipes))
