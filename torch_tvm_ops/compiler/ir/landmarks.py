"""Labels for the tensors that a forward could save for its backward.

The forward and the backward are each lowered anew for every class of call, and an operator may then take
another form: a tiny product becomes loops. A landmark is a value that is there in all forms, under one
label. Each result of each step of the source is one. An operator adds what its gradient reads besides.
"""

from collections import Counter
from collections.abc import Callable

from .tensor import Tensor


class Landmarks:
    """Of one lowering. `exchange` may give another tensor to go on with, in a landmark's place."""

    def __init__(self, exchange: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor) -> None:
        self._exchange = exchange
        self.restart()

    def restart(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._step, self._counts = 0, Counter[str]()

    def mark(self, what: str, tensor: Tensor) -> Tensor:
        """Labels it as in "3.places0". An operator must mark the same things whatever the sizes."""
        label = f"{self._step}.{what}{self._counts[what]}"
        self._counts[what] += 1
        self.tensors[label] = self._exchange(label, tensor)
        return self.tensors[label]

    def end_step(self, value: object) -> object:
        """Marks the step's result, which is a tensor, a plain tuple of them, or something else."""

        def marked(part: object) -> object:
            if type(part) is tuple:
                return tuple(map(marked, part))
            return self.mark("result", part) if isinstance(part, Tensor) else part

        value = marked(value)
        self._step, self._counts = self._step + 1, Counter()
        return value
