"""Takes the place of Triton's launcher and autotuner, in the tracer's thread. Its heuristics, and any other
wrapper, run as they are: on symbols, so that what they find out becomes a guard."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch._library.triton import set_wrap_triton_enabled
from torch.autograd.function import BackwardCFunction, Function, _SingleLevelFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from torch_tvm_ops.builder import locate
from torch_tvm_ops.frontends.traced.formulas import hint
from torch_tvm_ops.frontends.traced.numbers import bit_length
from torch_tvm_ops.frontends.traced.others import Others
from torch_tvm_ops.frontends.traced.refusals import Refused
from torch_tvm_ops.frontends.traced.writes import Watch
from torch_tvm_ops.frontends.triton import compile_options

from .launch import Slot
from .recording import Recording

# A compiled kernel's metadata has these too, but as the compiler's results.
_COMPILER_RESULTS = {"arch", "backend_name", "extern_libs", "warp_size", "cluster_dims"}
# Where `apply` is Python, it goes on to its base class's, which even an `apply` that was bound earlier does.
_HAS_APPLY = _SingleLevelFunction if isinstance(vars(Function)["apply"], classmethod) else Function
_IN_PLACE_OPERATORS = {
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__iand__",
    "__ior__",
}


@contextlib.contextmanager
def intercepting(watch: Watch, others: Others, device: torch.device) -> Iterator[None]:
    if not locate.package_dirs("triton"):
        yield
        return
    import triton

    launcher, thread = _Launcher(watch, others, device), threading.get_ident()

    def in_this_thread(owner: Any, name: str, ours: Callable[..., Any]) -> Any:
        theirs = getattr(owner, name)

        def either(*args: Any, **kwargs: Any) -> Any:
            return (
                ours(theirs, *args, **kwargs) if threading.get_ident() == thread else theirs(*args, **kwargs)
            )

        return mock.patch.object(owner, name, either)

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        results = super(_SingleLevelFunction, cls).apply(*args, **kwargs)
        return watch.handed_on(results, args) if threading.get_ident() == thread else results

    patches = [
        in_this_thread(triton.runtime.JITFunction, "run", launcher.run),
        in_this_thread(triton.runtime.Autotuner, "run", launcher.autotune),
        in_this_thread(triton.compiler.CompiledKernel, "__getitem__", launcher.compiled),
        in_this_thread(triton.next_power_of_2, "fn", _next_power_of_2),
        mock.patch.object(_HAS_APPLY, "apply", classmethod(apply)),
        *(
            in_this_thread(BackwardCFunction, name, lambda theirs, *args: watch.handed_on(theirs(*args)))
            for name in ("apply", "apply_boxed")
            if hasattr(BackwardCFunction, name)
        ),
        set_wrap_triton_enabled(False),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def _next_power_of_2(theirs: Callable[[int], int], n: Any) -> int:
    """One trace for each result."""
    if not isinstance(n, torch.SymInt):
        return theirs(n)
    return 1 << bit_length(n - 1) if n > 0 else 0


class _Launcher:
    """Each method is given Triton's own first."""

    def __init__(self, watch: Watch, others: Others, device: torch.device) -> None:
        self._start = lambda: Recording(watch, others, device)
        self._tuning: Recording | None = None

    def run(self, theirs: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:  # A launcher may ask the compiled kernel for its registers, to size the grid.
            args, kwargs = pytree.tree_map(_example, (args, kwargs))
            return theirs(kernel, *args, grid=grid, warmup=True, **kwargs)
        recording = self._tuning or self._start()
        recording.add(kernel, grid, args, kwargs)
        if not self._tuning:
            recording.finish()
        return None

    def compiled(self, _: Any, compiled: Any, grid: Any) -> Callable[..., None]:
        """One from `warmup` is compiled again, as its hints were for other arguments."""
        names = compile_options.option_names() - _COMPILER_RESULTS
        stored = {name: value for name, value in compiled.metadata._asdict().items() if name in names}
        options = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}  # from JSON
        kernel = compiled.src.fn
        fixed = {p.name: compiled.src.constants[(p.num,)] for p in kernel.params if p.is_constexpr}

        def run(*args: Any, stream: Any = None) -> None:
            if stream is not None:
                raise Refused(
                    "it gives a launch a stream, and an op runs on torch's current one; leave that out"
                )
            given = dict(zip(kernel.arg_names, args, strict=False))
            self.run(None, kernel, grid=grid, warmup=False, **(options | given | fixed))

        return run

    def autotune(self, _: Any, tuner: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        """Every configuration is traced, and the first call on the GPU times the op with each."""
        if warmup:
            tuner.warmup(*args, grid=grid, **kwargs)
            return
        if self._tuning:
            raise Refused("the kernel is under triton.autotune twice; join their configs")
        named = dict(zip(tuner.arg_names, args, strict=False))
        configs = _pruned(tuner, named, kwargs) if len(tuner.configs) > 1 else tuner.configs
        if len(configs) > 1 and (tuner.user_defined_pre_hook or tuner.user_defined_post_hook):
            raise Refused(
                "triton.autotune's pre_hook and post_hook cannot be honoured; drop them, as each timing run "
                "is a whole call of the op, on copies"
            )
        hooks = [(config.pre_hook, named | kwargs | config.all_kwargs()) for config in configs]
        _run_what_the_hooks_share(hooks)
        self._tuning = recording = self._start()
        try:
            for config, (hook, arguments) in zip(configs, hooks, strict=True):
                _held_back(hook, arguments)  # It may set a descriptor's block shape.
                tuner.fn.run(*args, grid=grid, warmup=warmup, **kwargs, **config.all_kwargs())
                recording.candidates[-1] = replace(recording.candidates[-1], configuration=str(config))
        finally:
            self._tuning = None
        tuner.best_config = configs[0] if len(configs) == 1 else _NotChosenYet()
        key = [recording.number(value) for value in map((named | kwargs).get, tuner.keys)]
        recording.finish(key=tuple(slot for slot in key if isinstance(slot, Slot)), bench=tuner._do_bench)


class _NotChosenYet:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise Refused(
            "it reads an autotuner's best_config, which is chosen only after tracing; size what follows for "
            "every configuration, or give the kernel just one"
        )


def _example(value: Any) -> Any:
    from triton.runtime.jit import MockTensor

    return MockTensor(value.dtype) if isinstance(value, torch.Tensor) else hint(value)


def _pruned(tuner: Any, named: dict[str, Any], kwargs: dict[str, Any]) -> list[Any]:
    """`early_config_prune` may be what keeps a kernel right, so it is given symbols, and makes guards.
    `perf_model` affects only speed, so it is given this call's numbers."""
    exact, estimating = copy.copy(tuner), copy.copy(tuner)
    exact.nargs, exact.perf_model = named, None
    kept = list(exact.prune_configs(kwargs))
    estimating.nargs, estimating.early_config_prune = pytree.tree_map(hint, named), lambda *_, **__: kept
    return list(estimating.prune_configs(pytree.tree_map(hint, kwargs))) or kept[:1]


class _HoldingBack(TorchFunctionMode):
    """Notes each method that changes a tensor, and does not run it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_method = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if is_method or "out" in (kwargs or {}):
            self.calls.append((func, args, kwargs or {}))
            return args[0] if is_method else kwargs["out"]
        return func(*args, **kwargs or {})


def _held_back(hook: Any, arguments: Mapping[str, Any]) -> list[tuple[Any, Any, Any]]:
    with _HoldingBack() as mode:
        if hook:
            hook(dict(arguments))
    return mode.calls


def _run_what_the_hooks_share(hooks: list[tuple[Any, dict[str, Any]]]) -> None:
    """What a `Config`'s `pre_hook` does to tensors is part of the trace, and so must be the same for all."""

    def outline(calls: Any) -> list[Any]:
        return [id(x) if isinstance(x, torch.Tensor) else repr(x) for x in pytree.tree_leaves(calls)]

    first, *rest = (_held_back(*each) for each in hooks)
    if any(outline(calls) != outline(first) for calls in rest):
        raise Refused(
            "the pre_hook of one Config changes a tensor, and that of another does not do the same; give all "
            "of them that hook, or clear the tensor before the launch"
        )
    for func, args, kwargs in first:
        func(*args, **kwargs)
