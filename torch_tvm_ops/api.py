"""The five ways to define an op. docs/api.md describes their arguments."""

import sys
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any, Unpack, overload

from .builder.recipe import Recipe
from .errors import DefinitionError
from .frontends.cuda import CudaRecipe
from .frontends.cute import CuteRecipe
from .frontends.traced.annotations import read_schema
from .frontends.traced.function import Settings, TracedFunction
from .frontends.triton import TritonRecipe
from .frontends.tvmscript import script_recipe
from .keywords import Args, CudaKeywords, LaunchKeywords, Sizes, TorchKeywords, TritonKeywords, TvmKeywords
from .pytorch.op import Op, qualified
from .pytorch.tuning import autotuned, tuned
from .spec.fingerprint import digest
from .spec.reader import Options, read_signature, strings
from .spec.schema import Schema
from .spec.signature import Signature

CudaSource = str | PathLike[str] | Callable[[], str | PathLike[str]]
Frontend = Callable[[Any], tuple[Signature | Schema, Recipe]]


def _define(
    name: str, source: Any, batch_dim: str | None, frontend: Frontend, fuse: bool = True
) -> Op | Callable[[Any], Op]:
    name = qualified(name)
    owner = str(sys._getframe(2).f_globals.get("__name__"))

    def define(source: Any) -> Op:
        try:
            return Op(name, *frontend(source), owner=owner, batch_dim=batch_dim, fuse=fuse)
        except DefinitionError as error:
            message = str(error)
            raise DefinitionError(message if name in message else f"{name}: {message}") from error.__cause__

    return define if source is None else define(source)


def _required(signature: str | None, options: Options, allow_dynamic: bool = False) -> Signature:
    if signature is None:
        raise DefinitionError('only TVMScript can do without a `signature`, such as "(x: T[n]) -> T[n]"')
    return read_signature(signature, options, allow_dynamic=allow_dynamic)


@overload
def torch_op(name: str, **keywords: Unpack[TorchKeywords]) -> Callable[[Callable[..., Any]], Op]: ...
@overload
def torch_op(name: str, source: Callable[..., Any], **keywords: Unpack[TorchKeywords]) -> Op: ...
def torch_op(
    name: str,
    source: Callable[..., Any] | None = None,
    *,
    mutates_args: Iterable[str] = (),
    specialize: Iterable[str] = (),
    fast_math: bool = False,
    tune: bool = False,
) -> Op | Callable[[Any], Op]:
    """An Op from a PyTorch function with annotations, which is traced for each class of call.

    With no `source`, a decorator.
    """

    def frontend(source: Any) -> tuple[Schema, Recipe]:
        fixed = strings(specialize, "specialize")
        schema = read_schema(source, strings(mutates_args, "mutates_args"), fixed)
        settings = Settings(fixed, bool(fast_math), tuned if tune else autotuned)
        return schema, TracedFunction(
            source, schema, settings, digest(getattr(source, "__code__", None), bool(tune))
        )

    return _define(name, source, None, frontend)


@overload
def tvm_op(name: str, **keywords: Unpack[TvmKeywords]) -> Callable[[object], Op]: ...
@overload
def tvm_op(name: str, source: object, **keywords: Unpack[TvmKeywords]) -> Op: ...
def tvm_op(
    name: str,
    source: object = None,
    *,
    signature: str | None = None,
    mutates_args: Iterable[str] = (),
    requires: Iterable[str] = (),
    specialize: Iterable[str] = (),
    batch_dim: str | None = None,
    fast_math: bool = False,
    entry: str | None = None,
    externs: Mapping[str, Op] | None = None,
    tune: bool = False,
    fuse: bool = True,
) -> Op | Callable[[Any], Op]:
    """An Op from TVMScript: TIR or Relax, as an object, text, a file or a factory.

    With no `source`, a decorator.
    """

    def frontend(source: Any) -> tuple[Signature | Schema, Recipe]:
        if not isinstance(externs or {}, Mapping) or not all(
            isinstance(op, Op) for op in (externs or {}).values()
        ):
            raise DefinitionError('externs must map names to Ops, as in {"add": my_op}')
        options = Options(mutates_args, requires, specialize)
        recipe = script_recipe(source, signature, options, entry, externs or {}, bool(fast_math))
        return recipe.signature, tuned(recipe) if tune else recipe

    return _define(name, source, batch_dim, frontend, bool(fuse))


@overload
def cuda_op(name: str, **keywords: Unpack[CudaKeywords]) -> Callable[[CudaSource], Op]: ...
@overload
def cuda_op(name: str, source: CudaSource, **keywords: Unpack[CudaKeywords]) -> Op: ...
def cuda_op(
    name: str,
    source: CudaSource | None = None,
    *,
    signature: str | None = None,
    mutates_args: Iterable[str] = (),
    requires: Iterable[str] = (),
    specialize: Iterable[str] = (),
    batch_dim: str | None = None,
    fast_math: bool = False,
    entry: str | None = None,
    grid: Sizes | None = None,
    block: Sizes | None = None,
    shared_mem: Sizes = 0,
    args: Args | None = None,
    constants: Mapping[str, Any] | None = None,
    scratch: Mapping[str, str] | None = None,
    flags: Iterable[str] = (),
    include_dirs: Iterable[str | PathLike[str]] = (),
) -> Op | Callable[[Any], Op]:
    """An Op from CUDA C++: a __global__ kernel or, with no `grid`, a host function.

    The source may be that of a torch extension, and the host function one on at::Tensors.

    With no `source`, a decorator for a function that returns the source.
    """

    def frontend(source: Any) -> tuple[Signature, Recipe]:
        read = _required(signature, Options(mutates_args, requires, specialize, scratch), grid is None)
        return read, CudaRecipe(
            name, source() if callable(source) else source, read, fast_math=bool(fast_math), entry=entry,
            grid=grid, block=block, shared_mem=shared_mem, args=args, constants=constants, flags=flags,
            include_dirs=include_dirs,
        )  # fmt: skip

    return _define(name, source, batch_dim, frontend)


@overload
def cute_op(name: str, **keywords: Unpack[LaunchKeywords]) -> Callable[[object], Op]: ...
@overload
def cute_op(name: str, source: object, **keywords: Unpack[LaunchKeywords]) -> Op: ...
def cute_op(
    name: str,
    source: object = None,
    *,
    signature: str | None = None,
    mutates_args: Iterable[str] = (),
    requires: Iterable[str] = (),
    specialize: Iterable[str] = (),
    batch_dim: str | None = None,
    fast_math: bool = False,
    args: Args | None = None,
    constants: Mapping[str, Any] | None = None,
    scratch: Mapping[str, str] | None = None,
) -> Op | Callable[[Any], Op]:
    """An Op from a @cute.jit function or callable object, or a factory of one.

    With no `source`, a decorator. CuteDSL chooses fast math call by call, so `fast_math` does nothing.
    """

    def frontend(source: Any) -> tuple[Signature, Recipe]:
        read = _required(signature, Options(mutates_args, requires, specialize, scratch))
        return read, CuteRecipe(source, read, args=args, constants=constants)

    return _define(name, source, batch_dim, frontend)


@overload
def triton_op(name: str, **keywords: Unpack[TritonKeywords]) -> Callable[[object], Op]: ...
@overload
def triton_op(name: str, source: object, **keywords: Unpack[TritonKeywords]) -> Op: ...
def triton_op(
    name: str,
    source: object = None,
    *,
    signature: str | None = None,
    mutates_args: Iterable[str] = (),
    requires: Iterable[str] = (),
    specialize: Iterable[str] = (),
    batch_dim: str | None = None,
    fast_math: bool = False,
    grid: Sizes | None = None,
    args: Args | None = None,
    constants: Mapping[str, Any] | None = None,
    scratch: Mapping[str, str] | None = None,
    num_warps: int | None = None,
    num_stages: int | None = None,
) -> Op | Callable[[Any], Op]:
    """An Op from a @triton.jit kernel, autotuned or not.

    With no `source`, a decorator. Triton has no fast-math switch, so `fast_math` does nothing.
    """

    def frontend(source: Any) -> tuple[Signature, Recipe]:
        read = _required(signature, Options(mutates_args, requires, specialize, scratch))
        options = {"num_warps": num_warps, "num_stages": num_stages}
        return read, TritonRecipe(source, read, grid=grid, args=args, constants=constants, options=options)

    return _define(name, source, batch_dim, frontend)
