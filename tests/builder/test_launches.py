"""A launch's options reach the driver, and an op agrees with the torch that it runs in."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from support import processes

import torch_tvm_ops as tto
from torch_tvm_ops.builder import linking, locate, nvidia, process
from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.frontends.tvmscript.tir import launches
from torch_tvm_ops.spec.dtypes import DTYPES
from torch_tvm_ops.spec.target import Target

needs_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0), reason="needs clusters"
)

LAUNCHES = """
#include "runtime/driver.h"
int main() {
  TtoBlob image{};
  TtoKernel kernel{&image, "k"};
  const int64_t larger = TTO_PREFER_CLUSTER(0, 4) | TTO_PREFER_CLUSTER(1, 2) | TTO_PREFER_CLUSTER(2, 1);
  for (const TtoLaunch& launch : {
           TtoLaunch{{32, 1, 1}, {64, 1, 1}, {1, 1, 1}, 0, 0},
           TtoLaunch{{32, 1, 1}, {64, 1, 1}, {16, 1, 1}, 0, TTO_COOPERATIVE | TTO_DEPENDENT},
           TtoLaunch{{32, 6, 1}, {64, 2, 1}, {2, 3, 1}, 0, TTO_REQUIRED_BLOCK | TTO_CLUSTERED},
           TtoLaunch{{32, 2, 1}, {64, 1, 1}, {1, 1, 1}, 0, TTO_CLUSTERED | larger}})
    tto::Driver::get().launch(kernel, launch, nullptr, 0, nullptr);
  for (const int device : {0, 3, 0}) printf("%d SMs\\n", tto::num_sms(device));
}
"""


def test_the_driver_is_given_each_flag(tmp_path):
    root, stub = Path(torch.__file__).parent, Path(__file__).parents[1] / "support/libcuda.c"
    subprocess.run(
        [*locate.cxx(), "-shared", "-fPIC", "-xc", stub, "-o", tmp_path / "libcuda.so.1"], check=True
    )
    command = [*locate.cxx(), "-std=c++20", "-w", "-xc++", "-", "-o", tmp_path / "main", f"-L{root / 'lib'}"]
    command += [f"-I{path}" for path in (locate.CSRC, root / "include", locate.tvm_ffi_dir() / "include")]
    subprocess.run([*command, "-lc10", "-ldl"], input=LAUNCHES, text=True, check=True)
    paths = os.pathsep.join([str(tmp_path), str(root / "lib"), os.environ.get("LD_LIBRARY_PATH", "")])
    output = subprocess.check_output(
        tmp_path / "main", env=os.environ | {"LD_LIBRARY_PATH": paths}, text=True
    )
    # The numbers are those of CUfunction_attribute, CUlaunchAttributeID and CUdevice_attribute in cuda.h.
    assert output.splitlines() == [
        "set 14: 1",
        "grid 32 1 1 block 64 1 1",
        "grid 32 1 1 block 64 1 1 [4: 16 1 1] [2: 1 0 0] [6: 1 0 0]",
        "grid 16 2 1 block 1 1 1",
        "grid 32 2 1 block 64 1 1 [4: 1 1 1] [11: 4 2 1]",
        *("get 16 of 0", "100 SMs", "get 16 of 3", "103 SMs", "100 SMs"),
    ]


def ranks(name, attribute="pass", blocks=4, cluster="[2]"):
    """Each block fills its row with its place in its cluster, from 1."""
    source = f"""
    @T.prim_func
    def ranks(y: T.Buffer((32, 128), "int32")):
        T.device_entry()
        {attribute}
        row = T.cta_id([{blocks}])
        rank = T.cta_id_in_cluster({cluster})
        column = T.thread_id([128])
        y[row, column] = rank + 1
    """
    return tto.tvm_op(name, source, mutates_args="y")


REQUIRED = 'T.attr({"tirx.required_block_size": 1})'


@pytest.mark.parametrize(
    ("options", "arch", "flag"),
    [
        ({"attribute": REQUIRED}, "sm_90", "TTO_REQUIRED_BLOCK"),
        ({"cluster": "[2], preferred=[4]"}, "sm_100", "TTO_PREFER_CLUSTER(0, "),
    ],
)
def test_native_tirx_hands_its_tags_to_the_launch(options, arch, flag, name, monkeypatch):
    if nvidia.nvrtc() is not None and nvidia.nvrtc().nvrtcVersion()[1] < 13:
        pytest.skip("needs CUDA 13")
    seen, launch = [], Program.launch
    monkeypatch.setattr(Program, "launch", lambda *args: seen.append(args[3]) or launch(*args))
    ranks(name, blocks=12, **options).build(torch.empty(32, 128, dtype=torch.int32, device="meta"), arch=arch)
    assert flag in seen[0].flags and "TTO_CLUSTERED" in seen[0].flags


def test_a_launch_tag_is_honoured_or_refused_by_name():
    tags = ["blockIdx.y", "tirx.use_programtic_dependent_launch", "tirx.use_cooperative_launch"]
    launch = launches._configuration([*tags, "tirx.use_dyn_shared_memory"], ["a", "b"], Target("sm_90"))
    assert (launch.grid, launch.shared_bytes) == (["1", "a", "1"], "b")
    assert launch.flags == "TTO_DEPENDENT | TTO_COOPERATIVE"
    with pytest.raises(tto.CompileError, match=r"'tirx\.use_priority' is not supported"):
        launches._configuration([*tags, "tirx.use_priority"], ["a"], Target("sm_90"))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("attribute", "blocks", "size"), [(REQUIRED, 4, 2), ("pass", 4, 2), ("pass", 3, 1), ("pass", 16, 16)]
)
def test_clusters_in_native_tirx(attribute, blocks, size, name):
    ranks(name, attribute, blocks, f"[{size}]")(y := torch.zeros(32, 128, dtype=torch.int32, device="cuda"))
    assert y.tolist() == [[row % size + 1 if row < blocks else 0] * 128 for row in range(32)]


@pytest.mark.gpu
@needs_hopper
def test_a_cuda_kernel_may_declare_a_cluster_of_16(name):
    source = """__global__ void __cluster_dims__(16, 1, 1) k(const float* x, int* out, int n) {
      int rank;
      asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
      out[blockIdx.x] = rank;
    }"""
    op = tto.cuda_op(name, source, signature="(x: float32[n]) -> int32[n]", grid="n", block=1)
    assert op(torch.ones(32, device="cuda")).tolist() == [*range(16)] * 2


ALLOCATOR = """
#include <dlfcn.h>
#include <stddef.h>
#define DRIVER(name, ...) ((int (*)(__VA_ARGS__))dlsym(dlopen("libcuda.so.1", RTLD_NOW), name))
int allocations;
void* allocate(size_t size, int device, void* stream) {
  void *context = 0, *data = 0;
  DRIVER("cuDevicePrimaryCtxRetain", void**, int)(&context, device);
  DRIVER("cuCtxSetCurrent", void*)(context);
  DRIVER("cuMemAlloc_v2", void**, size_t)(&data, size);
  ++allocations;
  return data;
}
void release(void* data, size_t size, int device, void* stream) {}
"""


@pytest.mark.gpu
def test_results_come_from_a_pluggable_allocator(tmp_path):
    library = tmp_path / "allocator.so"
    command = [*locate.cxx(), "-shared", "-fPIC", "-xc", "-", "-ldl", "-o", library]
    subprocess.run(command, input=ALLOCATOR, text=True, check=True)
    code = f"""
    import ctypes
    memory = torch.cuda.memory
    memory.change_current_allocator(memory.CUDAPluggableAllocator("{library}", "allocate", "release"))
    count = ctypes.c_int.in_dll(ctypes.CDLL("{library}"), "allocations")
    x = torch.ones(4, device="cuda")
    tto.vector_add(x, x)
    before = count.value
    y = tto.vector_add(x, x)
    print(count.value - before, y.tolist())
    """
    assert processes.run(code, tmp_path) == "1 [2.0, 2.0, 2.0, 2.0]"


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name.startswith("float8_e")])
def test_float8_rounds_and_overflows_as_in_torch(dtype, name, device):
    source = f"""
    @R.function
    def narrow(x: R.Tensor(("n",), "float32")):
        return R.astype(x, "{dtype}")
    """
    every_bfloat16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    x = torch.cat([every_bfloat16, every_bfloat16.nextafter(torch.zeros(()))]).to(device)
    actual, expected = tto.tvm_op(name, source)(x), x.to(DTYPES[dtype].torch)
    torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_the_blobs_of_long_host_code_stay_writable(name, monkeypatch):
    """Such code is not optimised, and so keeps its order. The runtime notes in a blob where it is loaded."""
    monkeypatch.setattr(linking, "LONG_HOST_CODE", 0)
    monkeypatch.setattr(process, "processors", lambda: 2)

    def function(x: torch.Tensor) -> torch.Tensor:
        return (x.softmax(0) @ x).sin() * 7.25

    op = tto.torch_op(name, function)
    symbols = subprocess.check_output(["nm", op.build(torch.empty(64, 64), arch="sm_90").path], text=True)
    sections = re.findall(r"(\w) blob\d+$", symbols, re.MULTILINE)
    assert len(sections) > 1 and set(sections) == {"d"}
