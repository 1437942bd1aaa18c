"""An autotuned launch as one of a case's choices, which pytorch/tuning.py settles by timing."""

from torch_tvm_ops.frontends.traced.steps import Number, Step
from torch_tvm_ops.spec.expr import Expr
from torch_tvm_ops.spec.fingerprint import digest

from .launch import launch_of


def choice_of(step: Step) -> str:
    """Its name among a case's choices. Launches that are alike, as in a model's layers, share one."""
    problem = digest(step.arguments["digest"], repr(key_of(step)))
    return f"{launch_of(step.arguments).candidates[0].kernel.__name__} ({problem[:8]})"


def key_of(step: Step) -> list[Expr]:
    numbers = (step.arguments["numbers"][slot.position] for slot in launch_of(step.arguments).key)
    return [number.formula for number in numbers if isinstance(number, Number)]
