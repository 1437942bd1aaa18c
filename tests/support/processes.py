"""Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A short process would spend much of its time in the garbage collector, while importing and at exit.
PREAMBLE = """\
import atexit, gc
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
import sys, torch
import torch_tvm_ops as tto
"""


def start(code, folder, **environment):
    script = Path(folder) / f"script{len(list(Path(folder).glob('script*.py')))}.py"
    script.write_text(PREAMBLE + textwrap.dedent(code))
    # The script may import the file of the test that runs it.
    test_file = ROOT / os.environ.get("PYTEST_CURRENT_TEST", "tests/conftest.py").partition("::")[0]
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = [ROOT, ROOT / "tests", test_file.parent, *inherited]
    variables = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        **{k: str(v) for k, v in environment.items()},
    }
    return subprocess.Popen(
        [sys.executable, script], env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out.strip()


def run(code, folder, **environment):
    return finish(start(code, folder, **environment))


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
