"""What a build is for: a CPU's instruction set, or one CUDA architecture."""

import re
from dataclasses import dataclass

import torch

from torch_tvm_ops.errors import CompileError

CPUS = ("cpu", "cpu_avx2", "cpu_avx512")  # The first runs on any machine of its architecture.
# Of the A100, A40, L40, H100 and so on: what `num_sms` is taken to be with no GPU to ask.
_USUAL_SMS = {75: 40, 80: 108, 86: 84, 89: 142, 90: 132, 100: 148, 120: 170}


@dataclass(frozen=True)
class Target:
    arch: str  # one of CPUS, or "sm_90" and the like

    @property
    def is_cuda(self) -> bool:
        return self.arch not in CPUS

    @property
    def kind(self) -> str:
        """`arch`, without a CPU's instruction set."""
        return self.arch if self.is_cuda else "cpu"

    @property
    def capability(self) -> int:
        return int(self.arch[3:]) if self.is_cuda else 0

    @property
    def exact_arch(self) -> str:
        """The architecture with the instructions that only this chip has, such as wgmma."""
        return self.arch + ("a" if self.capability >= 90 else "")

    def num_sms(self, device: torch.device) -> int:
        """For arguments on this device. Examples that are on no GPU do not start CUDA."""
        if not self.is_cuda:
            return 1
        if device.type == "cuda" and torch.cuda.is_available():
            return int(torch.cuda.get_device_properties(device).multi_processor_count)
        if torch.cuda.is_initialized() and Target.of(current := torch.device("cuda")) == self:
            return self.num_sms(current)
        return _USUAL_SMS.get(self.capability, _USUAL_SMS[90])

    @staticmethod
    def named(arch: object) -> "Target":
        if not isinstance(arch, str) or not re.fullmatch(
            rf"{'|'.join(CPUS)}|sm_[1-9][0-9]{{1,2}}[af]?", arch
        ):
            raise CompileError(f'arch must be "cpu", "cpu_avx2", "cpu_avx512" or like "sm_90", not {arch!r}')
        return Target(arch.rstrip("af"))

    @staticmethod
    def of(device: torch.device) -> "Target":
        if device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(device)
            return Target(f"sm_{major}{minor}")
        name = f"cpu_{torch.backends.cpu.get_cpu_capability().lower()}"  # It heeds ATEN_CPU_CAPABILITY.
        return Target(name) if name in CPUS else CPU

    def runs_on(self, actual: "Target") -> bool:
        """A CPU has the instructions of those before it. Before Hopper, so has a later GPU of one
        generation."""
        if not self.is_cuda and not actual.is_cuda:
            return CPUS.index(self.arch) <= CPUS.index(actual.arch)
        is_sibling = (
            self.capability // 10 == actual.capability // 10 and self.capability <= actual.capability < 90
        )
        return self == actual or is_sibling


CPU = Target("cpu")
