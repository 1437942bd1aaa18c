"""The question that a build answers: one target, set of dtypes and class of shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch_tvm_ops.errors import CallError

from . import expr
from .binding import Binding
from .expr import Expr
from .signature import Scalar, Signature
from .target import Target


@dataclass
class Case:
    """A compiler sees the sizes of the call only by asking questions here.

    Each answer is recorded, and the variant that results serves exactly the calls for which all
    of them are the same. The C++ kernel checks that on every call.
    """

    binding: Binding
    target: Target
    general: bool = False  # Build for any shape: every `holds` is answered no.
    can_run: bool = False  # The arguments are real, and kernels may be timed on them.
    guards: list[Expr] = field(default_factory=list)  # answers that only buy speed
    pins: list[Expr] = field(default_factory=list)  # answers that the code cannot do without
    settings: Mapping[str, int] = field(default_factory=dict)  # a tuner's, in place of the defaults
    choices: dict[str, tuple[int, ...]] = field(default_factory=dict)  # what it could set, the default first

    def __post_init__(self) -> None:
        """A launch may use symbols that the signature does not, and so that a binding lacks. And a binding
        knows no target, so its `num_sms` is only a guess for examples that are on no GPU."""
        binding, signature = self.binding, self.signature
        more = {name: binding.trait(name) for name in signature.traits if name not in binding.values}
        if signature.has_num_sms:
            more[expr.NUM_SMS] = self.target.num_sms(binding.device)
        if any(binding.values.get(name) != value for name, value in more.items()):
            self.binding = replace(binding, values=binding.values | more)

    @property
    def signature(self) -> Signature:
        return self.binding.signature

    @property
    def absent(self) -> tuple[str, ...]:
        return tuple(name for name in self.signature.inputs if self.binding.arguments[name] is None)

    @property
    def specialized(self) -> dict[str, Scalar]:
        """The values that are known at compile time."""
        kinds = {"int": int, "float": float, "bool": bool}
        signature, binding = self.signature, self.binding
        return {
            name: kinds[signature.scalars[name]](binding.arguments[name])
            if name in signature.scalars
            else int(binding.values[name])
            for name in signature.specialize
        }

    @property
    def variables(self) -> dict[str, Scalar | str]:
        """What a factory is called with."""
        return {**self.binding.dtypes, **self.specialized}

    def dtype(self, tensor: str) -> str:
        return self.binding.dtype(self.signature.tensors[tensor])

    def fold(self, value: Expr) -> Expr:
        """`value` with the specialised names and the traits replaced by their values."""
        used = set(expr.symbols(value)).intersection((*self.signature.specialize, *self.signature.traits))
        return expr.substitute(value, {name: int(self.binding.values[name]) for name in used})

    def holds(self, condition: Expr) -> bool:
        """Whether a faster path may rely on `condition`. No is always a safe answer."""
        condition = self.fold(condition)
        if isinstance(condition, int):
            return bool(condition)
        if isinstance(condition, expr.Apply) and condition.op in ("==", "<=") and len({*condition.args}) == 1:
            return True
        if self.general or not set(expr.symbols(condition)) <= self.binding.values.keys():
            return False
        try:
            answer = bool(expr.evaluate(condition, self.binding.values))
        except ArithmeticError:
            return False
        _record(self.guards, condition if answer else expr.apply("not", condition))
        return answer

    def hint(self, value: Expr) -> int:
        """Its value in this call, only to choose which questions to ask."""
        return 0 if self.general else int(self.binding.evaluate(value))

    def value_up_to(self, value: Expr, limit: int) -> int | None:
        """Its value in this call, for a faster path to rely on, if that is no more than `limit`."""
        if not self.holds(expr.apply("<=", value, limit)):
            return None
        result = int(self.binding.evaluate(value))
        return result if self.holds(expr.apply("==", value, result)) else None

    def pin(self, value: Expr) -> int:
        """The value in this call. The variant then serves only calls with the same one."""
        result = int(self.binding.evaluate(value))
        if result < -expr.INT64_MAX:  # The bits of -0.0, which no literal spells.
            self.decide(expr.apply("<", value, -expr.INT64_MAX))
        else:
            self.decide(expr.apply("==", value, result))
        return result

    def decide(self, condition: Expr) -> bool:
        """The truth in this call. The variant then serves only calls with the same answer."""
        answer = bool(self.binding.evaluate(condition))
        _record(self.pins, self.fold(condition if answer else expr.apply("not", condition)))
        return answer

    def require(self, condition: Expr, reason: str) -> None:
        """Refuses this call, and keeps the variant from later ones, unless `condition` holds."""
        if not self.binding.evaluate(condition):
            raise self.refuse(
                f"{reason}: needs {expr.text(condition)}, but got {self.binding.describe(condition)}"
            )
        _record(self.pins, self.fold(condition))

    def refuse(self, problem: str) -> CallError:
        return self.binding.error(problem)


def _record(conditions: list[Expr], condition: Expr) -> None:
    if not isinstance(condition, int) and condition not in conditions:
        conditions.append(condition)
