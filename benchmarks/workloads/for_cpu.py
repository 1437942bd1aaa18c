"""Every kind of workload again, at sizes that suit a CPU: mostly a few megabytes, which its caches hold."""

from dataclasses import replace

import torch

from . import awkward, layouts, loops, products, windows
from .rows import workload
from .workload import BF16, F16, F32

_ORDINARY = (
    "gelu",
    "silu",
    "log_softmax",
    "layer_norm",
    "column mean",
    "row maximum",
    "maximum",
    "transpose",
)
_FAMILIES = {
    "ordinary": [workload(label, F32, 2048, 1024) for label in _ORDINARY],
    "rows": [
        workload("add", F32, 2**21),
        workload("add", BF16, 2**22),
        workload("add", F32, 2**25),
        workload("power", F32, 2**21),
        workload("tanh", F32, 2048, 1024),
        workload("softplus", F32, 2048, 1024),
        workload("silu(a) * b", BF16, 512, 4096),
        workload("softmax", F32, 2048, 1024),
        workload("softmax", BF16, 512, 4096),
        workload("rms_norm", BF16, 512, 4096),
        workload("sum", F32, 2**22),
        workload("column sum", F32, 1024, 4096),
        workload("cumsum", F32, 1024, 2048),
        workload("residual rms_norm", BF16, 512, 4096),
        workload("cross-entropy", BF16, 64, 50257),
        workload("rotary", BF16, 512, 128, h=32),
        workload("softmax", F16, 2048, 1023),
        workload("bias gelu", BF16, 512, 4099),
        workload("transpose", BF16, 1023, 2049),
        workload("softmax", F32, 2**16, 32),
        workload("layer_norm", BF16, 2**14, 128),
        workload("row sum", F32, 2**17, 16),
        workload("column sum", F32, 2**17, 16),
        workload("softmax", F32, 2, 2**20),
        workload("cumsum", F32, 1, 2**21),
        workload("rms_norm", BF16, 16, 4096),
        workload("softmax", F32, 16, 100),
        workload("silu(a) * b", F32, 4, 256),
        workload("sort", F32, 128, 1024),
        workload("matmul", F32, 512, 512),
    ],
    "awkward": [
        awkward.to_float8(512, 4096),
        awkward.middle_softmax(8, 21, 2**13),
        workload("softmax", F16, 2**14, 77),
        workload("transpose", BF16, 2**17, 17),
    ],
    "layouts": [layouts.halves(F32, 256, 5504), layouts.channels_last(F32, 4, 96, 56, 56)],
    "loops": [
        loops.recurrence(256, 4096),
        loops.recurrence(2, 512, 1024),
        loops.histogram(torch.int32, 2**21, 256),
        loops.routing(4096, 64, 4),
    ],
    "products": [
        products.in_loops(F32, 384, 512, 640, relu=True),
        products.int4(1, 2048, 4096, target=1.0),
        products.int8(4, 2048, 2048),
        products.distances(256, 512, 100),
        products.tiny(10**5, 4),
        products.tiny(10**5, 3),
    ],
    "windows": [
        windows.causal(F32, 2, 512, 2000),
        windows.pool(F32, 2, 4, 64, 112, 112),
        windows.pool(F16, 1, 4, 128, 56, 56),
    ],
}
# Inductor has no `associative_scan` for the CPU, and the special kernels and TVM's pipeline are the GPU's.
FAMILIES = {
    family: [
        replace(
            each,
            target=1.3,
            special=None,
            for_tvm=None,
            compiled="recurrence" not in each.title and each.compiled,
        )
        for each in workloads
    ]
    for family, workloads in _FAMILIES.items()
}
