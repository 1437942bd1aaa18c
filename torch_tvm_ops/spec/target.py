"""What a build is for: the CPU, or one CUDA architecture."""

import re
from dataclasses import dataclass

import torch

from torch_tvm_ops.errors import CompileError

# Of the A100, A40, L40, H100 and so on: what `num_sms` is taken to be with no GPU to ask.
_USUAL_SMS = {75: 40, 80: 108, 86: 84, 89: 142, 90: 132, 100: 148, 120: 170}


@dataclass(frozen=True)
class Target:
    arch: str  # "cpu", or "sm_90" and the like

    @property
    def is_cuda(self) -> bool:
        return self.arch != "cpu"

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
        if not isinstance(arch, str) or not re.fullmatch(r"cpu|sm_[1-9][0-9]{1,2}[af]?", arch):
            raise CompileError(f'arch must be "cpu" or like "sm_90", not {arch!r}')
        return Target(arch.rstrip("af"))

    @staticmethod
    def of(device: torch.device) -> "Target":
        if device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(device)
            return Target(f"sm_{major}{minor}")
        return CPU


CPU = Target("cpu")
