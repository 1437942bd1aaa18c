"""A million calls from 8 threads, each on its own stream, with changing shapes."""

import gc
import os
import random
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from tvm.script import relax as R

import torch_tvm_ops as tto

from .timing import hardware, report

THREADS, CALLS, BATCH = 8, 1_000_000, 50


@tto.tvm_op("bench::with_temporaries")
@R.function
def with_temporaries(x: R.Tensor(("n", "d"), "float32"), y: R.Tensor(("n", "d"), "float32")):
    return R.cumsum(x, 1) + R.sum(y, 0) - R.max(x, 1, keepdims=True)


OPS = [(tto.vector_add, torch.add), (with_temporaries, lambda x, y: x.cumsum(1) + y.sum(0) - x.amax(1, True))]


def work(stream: torch.cuda.Stream, seed: int, calls: int) -> int:
    """The number of wrong elements. Every result is checked; small whole numbers make each exact."""
    generator = random.Random(seed)
    with torch.cuda.stream(stream):
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        for _ in range(calls // BATCH):
            shape = (generator.randint(1, 200), generator.randint(1, 300))
            x, y = (torch.randint(9, shape, device="cuda", dtype=torch.float32) for _ in range(2))
            op, reference = generator.choice(OPS)
            wrong += (torch.stack([op(x, y) for _ in range(BATCH)]) != reference(x, y)).sum()
        return int(wrong)


def memory() -> tuple[int, int]:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    if used.get(str(os.getpid()), "").isdigit():
        return host, int(used[str(os.getpid())]) << 20
    print("nvidia-smi does not list this process, so this is the whole GPU's memory")
    free, total = torch.cuda.mem_get_info()
    return host, total - free


def main() -> bool:
    streams = [torch.cuda.Stream() for _ in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:

        def run(calls: int) -> int:
            return sum(pool.map(work, streams, range(calls, calls + THREADS), [calls // THREADS] * THREADS))

        wrong, before = run(CALLS // 10), memory()  # Builds, and fills the allocators' pools.
        wrong += run(CALLS)
        host, device = (max(after - start, 0) / 2**20 for after, start in zip(memory(), before, strict=True))
    print(hardware())
    return all(
        [
            report("wrong elements", wrong, 0),
            report("host growth, MiB", host, 4),
            report("device growth, MiB", device, 0),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
