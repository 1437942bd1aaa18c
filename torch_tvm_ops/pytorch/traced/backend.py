"""`torch.compile(model, backend="tvm_ops")`. AOTAutograd gives a forward and a backward, and each becomes one
traced op. A layer that a model repeats becomes an op of its own, which those two call."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import detect_fake_mode
from torch.fx import GraphModule

from torch_tvm_ops.builder import garbage, runtime, tvm_patches
from torch_tvm_ops.errors import DefinitionError
from torch_tvm_ops.frontends.traced import decompositions, fakes
from torch_tvm_ops.frontends.traced.formulas import NoFormula
from torch_tvm_ops.frontends.traced.function import Settings
from torch_tvm_ops.frontends.traced.refusals import Refused

from . import repetition
from .graph_op import as_one_op
from .layers import Layers
from .partition import partition


def compile_graph(
    module: GraphModule,
    examples: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """The back end. It takes `options={"fast_math": True}`."""
    options = dict(options or {})
    settings = Settings(fast_math=bool(options.pop("fast_math", False)))
    if mode not in (None, "default") or options:
        refused = f"the option {next(iter(options))!r}" if options else f"mode={mode!r}"
        raise DefinitionError(f"the tvm_ops back end does not take {refused}; its one option is fast_math")
    runtime.start_building()  # entry.py has, unless a program gave torch this function and not the name.
    tvm_patches.start_reading_symbols()
    if fake_mode := detect_fake_mode(examples):  # torch's own, which serves this one compilation
        fakes.correct(fake_mode)
    layers = Layers(settings)
    if torch._functorch.config.activation_memory_budget == 1:  # A lower one is for the graph as a whole.
        repetition.fold(module, layers.function_of)

    def compile_half(half: GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
        return _boxed(_as_op_or_eager(half, settings), layers.modules)

    backend: Callable[..., Callable[..., Any]] = aot_autograd(
        fw_compiler=compile_half,
        partition_fn=partition,
        decompositions=decompositions.table(),
        keep_inference_input_mutations=True,
    )
    with (
        garbage.uncollected(),
        torch._functorch.config.patch(recompute_views=True, enable_autograd_cache=False),
        torch._inductor.config.patch(enable_auto_functionalized_v2=False),
    ):
        try:
            compiled = backend(module, examples)
        except Exception:
            if not layers.gave_up:
                raise
        # After a layer gave up, the first trace is of no use, whether it failed or not.
        return backend(module, examples) if layers.gave_up else compiled


def _boxed(module: GraphModule, layers: list[GraphModule]) -> Callable[[list[Any]], Any]:
    def run(args: list[Any]) -> Any:
        return module.forward(*args)

    # A layer's op can be traced again, for other strides, only while its module lives.
    vars(run).update(_boxed_call=True, layers=layers)
    return run


def _as_op_or_eager(module: GraphModule, settings: Settings) -> GraphModule:
    try:
        return as_one_op(module, settings)
    except (Refused, NoFormula) as error:
        why = error if isinstance(error, Refused) else f"the host cannot work out {error}"
        warnings.warn(f"the tvm_ops back end leaves a graph to eager PyTorch, as {why}", stacklevel=2)
        return module
