"""A Python function as an op's recipe."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_tvm_ops.builder.family import Traces
from torch_tvm_ops.builder.recipe import Recipe
from torch_tvm_ops.spec.arrangement import Leaves, group, spread
from torch_tvm_ops.spec.binding import complete
from torch_tvm_ops.spec.fingerprint import digest
from torch_tvm_ops.spec.schema import Argument, Schema, TensorKind

# Of the ops that the package itself makes of graphs, such as those that serve a gradient (see joint.py).
PACKED = Schema(
    (
        Argument("tensors", TensorKind(strided=True, is_list=True, has_gaps=True)),
        Argument("ints", "list[int]"),
        Argument("floats", "list[float]"),
    ),
    (TensorKind(is_list=True),),
    is_traced=True,
)


@dataclass(frozen=True)
class Settings:
    specialize: Collection[str] = ()  # parameters, or single leaves
    fast_math: bool = False
    finish: Callable[[Recipe], Recipe] = lambda recipe: recipe  # for each trace's, as `tune=True` needs


class TracedFunction(Traces):
    """`differentiated` stands in for `function` where a gradient is traced. A backward reads saved values,
    but is differentiated as a function of the forward's arguments."""

    def __init__(
        self, function: Callable[..., Any], schema: Schema, settings: Settings, fingerprint: str,
        differentiated: Callable[..., Any] | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.function, self.differentiated = function, differentiated or function
        self.cannot_trace = False  # Noted by a caller that has another way.
        self.signature, self.settings = schema, settings
        self.fingerprint = digest(fingerprint, repr(schema), sorted(settings.specialize), settings.fast_math)

    def as_its_op(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Runs the function, inside another's trace, just as a call of the op would have: on the schema's
        types, with no autocast, and with results that share no memory."""
        schema = self.signature
        given = [*map(_converted, schema.parameters, complete(name, schema, args, kwargs))]
        flat = Flat(self.function, schema, leaves := Leaves(schema, given))
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            outputs = flat(list(leaves.given.values()))
        seen = {storage(x) for x in leaves.tensors.values()}
        for position, output in enumerate(outputs):
            outputs[position] = output.clone() if storage(output) in seen else output
            seen.add(storage(output))
        results = group(outputs, flat.groups)
        return tuple(results) if len(results) > 1 else next(iter(results), None)


def storage(tensor: torch.Tensor) -> int:
    """The same for tensors that share memory."""
    has_one = tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return int(tensor.untyped_storage()._cdata) if has_one else id(tensor)


def _converted(parameter: Argument, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_converted(parameter, item) for item in value]
    if "float" in str(parameter.type) and isinstance(value, int | torch.SymInt):
        return torch.sym_float(value)
    return int(value) if "int" in str(parameter.type) and isinstance(value, bool) else value


def _outputs_of(schema: Schema, result: Any) -> tuple[list[torch.Tensor], tuple[int, ...]]:
    """The tensors that a function returned, and their groups. Raises TypeError unless its annotation fits."""
    count = len(schema.returns)
    results = (
        [result] if count == 1 and not (_is_sequence(result) and not schema.returns[0].is_list) else result
    )
    results = () if result is None and not count else results
    fits = _is_sequence(results) and len(results) == count
    fits = fits and all(
        _is_sequence(x) == kind.is_list for x, kind in zip(results, schema.returns, strict=True)
    )
    if not fits or not all(isinstance(x, torch.Tensor) for x in spread(results)[0]):
        raise TypeError(f"it returns {_outline(result)}, but is annotated {str(schema).rpartition('-> ')[2]}")
    return spread(results)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _outline(value: Any) -> str:
    if _is_sequence(value):
        return f"({', '.join(map(_outline, value))})"
    return "Tensor" if isinstance(value, torch.Tensor) else type(value).__name__.removeprefix("Sym")


class Flat:
    """A function from the leaves of a call like this one to its outputs. Afterwards it knows their groups."""

    def __init__(self, function: Callable[..., Any], schema: Schema, leaves: Leaves) -> None:
        self._function, self._schema, self._rebuild = function, schema, leaves.rebuilder()
        self.groups: tuple[int, ...] = ()

    def __call__(self, leaves: Sequence[Any]) -> list[torch.Tensor]:
        outputs, self.groups = _outputs_of(
            self._schema, self._schema.call(self._function, self._rebuild(leaves))
        )
        return outputs
