import gc
import itertools
import os
import platform
import re
import shutil
import sys
import tempfile
import threading

import pytest
import torch
from hypothesis import HealthCheck, settings

from torch_tvm_ops.builder import linking, runtime

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # Searching the objects of torch and TVM for cycles is slow, and finds none.
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False
HAS_GPU = torch.cuda.is_available()
_numbers = itertools.count()
SLOW_FOLDERS = ("pytorch", "integration", "deploy", "builder")  # Their tests start Pythons and C++ compilers.


def pytest_configure(config):
    """One empty cache for the run, which its workers and their child processes inherit."""
    if "TORCH_TVM_OPS_CACHE_DIR" not in os.environ:
        folder = os.environ["TORCH_TVM_OPS_CACHE_DIR"] = tempfile.mkdtemp(prefix="tto-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("TORCH_TVM_OPS_VERIFY", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Else NumPy's threads spin in every new process.
    # Else each process that compiles first tries every vector extension, in a new Python for each.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """Builds the runtime while the workers start, as they would all wait for it."""
    (thread := threading.Thread(target=runtime.path)).start()
    config.add_cleanup(thread.join)


def pytest_collection_modifyitems(items):
    """The long tests go first, lest one worker run them at the end while the others are idle."""
    places = {folder: place for place, folder in enumerate(SLOW_FOLDERS)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _forget_bundles_runtimes():
    """A loaded bundle's copy would stand in for the cache's, which later tests copy into caches of their own."""
    runtime._offered.clear()


@pytest.fixture(autouse=True)
def _forget_graphs():
    """A test's parameters share its lambdas, and so would share their limit on recompiles."""
    yield
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo and dynamo.utils.counters["stats"]:
        dynamo.reset()
        dynamo.utils.counters.clear()


@pytest.fixture
def name(request):
    """An op name that no other test has."""
    return f"test::{re.sub(r'[^A-Za-z0-9]+', '_', request.node.name)[5:80]}_{next(_numbers)}"


@pytest.fixture
def quick_linker(monkeypatch):
    """For tables of small ops, which would spend a third of their time in the system's linker. It need
    not read the C and C++ libraries either, since torch has loaded them for the whole process."""
    if shutil.which("ld.gold"):
        quick = ("-fuse-ld=gold", "-fno-use-linker-plugin", "-nodefaultlibs")
        monkeypatch.setattr(linking, "FLAGS", (*linking.FLAGS, *quick))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[pytest.param(True, marks=pytest.mark.gpu) if HAS_GPU else False],
    ids=["cuda" if HAS_GPU else "cpu"],
)
def has_gpu(request):
    """For a test that runs once, and checks more where there is a GPU. There, `-m gpu` selects it."""
    return request.param


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu_code(request, monkeypatch):
    """A device on which the GPU's schedules run: the GPU, or the CPU with their code emulated."""
    if request.param == "cuda":
        return "cuda"
    if platform.machine() != "x86_64":
        pytest.skip("the emulator switches threads in x86-64 assembly")
    from support import emulator

    emulator.install(monkeypatch)
    return "cpu"


@pytest.fixture(params=["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request, monkeypatch):
    """A device on which Triton's kernels run: the GPU, or the CPU with Triton's interpreter."""
    if request.param == "cuda":
        return "cuda"
    from support import interpreted_triton

    interpreted_triton.install(monkeypatch)
    return "cpu"


@pytest.fixture(params=["op", "back end"])
def native(request, name):
    """Makes a function of tensors native, in each of the two ways that trace it."""
    from support.traced import of_tensors

    from torch_tvm_ops.pytorch.traced.entry import compile_graph

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        if request.param == "op":
            yield lambda function: of_tensors(name, function)
        else:
            yield lambda function: torch.compile(function, backend=compile_graph, fullgraph=True)
