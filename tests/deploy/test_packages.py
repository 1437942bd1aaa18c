"""`package`, from an exported program to a process that has torch alone."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from support import languages, libtorch, processes
from torch import Tensor
from torch.export import Dim

import torch_tvm_ops as tto

NEGATIVE = '@R.function\ndef f(x: R.Tensor(("n",), "float32")):\n    return R.negative(x)'
RUN = """
    from torch._inductor import aoti_load_package
    model = aoti_load_package("{path}")
    for inputs, expected in torch.load("{calls}"):
        torch.testing.assert_close([*model(*inputs), *inputs], expected, atol=1e-4, rtol=1e-4)
"""


def packaged(function, inputs, dynamic_shapes, path):
    class Model(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    exported = torch.export.export(Model(), inputs, dynamic_shapes=(dynamic_shapes,))
    return tto.package(exported, path, inductor_configs=libtorch.QUICKLY)


def record(function, calls, path):
    """Each call's arguments, with its results and its arguments afterwards."""
    recorded = []
    for inputs in calls:
        mutated = [x.clone() for x in inputs]
        recorded.append((inputs, [*function(*mutated), *mutated]))
    torch.save(recorded, path)
    return path


def mixed(
    xs: list[Tensor], bias: Tensor | None, rows: Tensor, k: int, scale: float = 2.0, *, mode: str = 'a"ß',
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
    y = torch.ops.packaged.norm(xs[0] * scale + k + len(mode), xs[1])
    attended = F.scaled_dot_product_attention(*[y[None, None]] * 3)[0, 0]
    return y.T, [attended.to(dtype), xs[1].index_select(0, rows)]


def test_packages_run_with_torch_alone_and_beside_other_definitions(tmp_path):
    """A Relax op, a mutating TIR op from a bundle, and a traced op that calls the first. It is one test, as
    each package takes long to compile."""
    norm = tto.tvm_op("packaged::norm", languages.rms_norm, fuse=False)
    traced = tto.torch_op("packaged::mixed", mixed)
    total, fused = languages.Tir.accumulate("packaged::total"), languages.Relax.axpy("packaged::fused")
    tto.save(tmp_path / "ops.tto", total.build(torch.ones(8), torch.ones(8)))
    tto.load(tmp_path / "ops.tto")

    def model(x, w, sums, rows):
        y = norm(fused(x, x, 1.0), w)
        total(sums, y.sum(0))
        a, (b, c) = traced([y, w], None, rows, x.size(0))
        return a, b, c

    inputs = [(torch.randn(n, 8), torch.randn(8), torch.randn(8), torch.tensor([5, 0])) for n in (4, 1, 37)]
    path = packaged(model, inputs[0], ({0: Dim("n", min=1)}, None, None, None), tmp_path / "model.pt2")
    run = RUN.format(path=path, calls=record(model, inputs, tmp_path / "calls.pt"))
    code = f"""{run}
    with torch.profiler.profile() as profile:
        model(*inputs)
    print(*sorted({{event.name.split("_")[-2] for event in profile.events() if "::packaged" in event.name}}))
    try:
        model(*inputs[:3], torch.tensor([8, 0]))
    except RuntimeError:
        print("an op's error stops the model")
    space, name = next(event.name for event in profile.events() if "_total_" in event.name).split("::")
    try:
        getattr(getattr(torch.ops, space), name)(*torch.ones(2, 8).double())
    except RuntimeError as error:
        assert "that it was exported for" in str(error), error
    """
    output = processes.run_with_torch_alone(code, TMPDIR=tmp_path)
    assert output == "mixed norm total\nan op's error stops the model" and not list(tmp_path.glob("tto-*"))

    # Here the name gets another definition, and a second package. Each package is loaded twice.
    norm, x = tto.tvm_op("packaged::norm", NEGATIVE, fuse=False), torch.ones(2)
    other = packaged(norm, (x,), (None,), tmp_path / "other.pt2")
    for _ in range(2):
        assert torch._inductor.aoti_load_package(other)(x).tolist() == norm(x).tolist() == [-1, -1]
        exec(textwrap.dedent(run), {"torch": torch})

    # A package's copy of tvm-ffi is there first, and then TVM comes.
    code = f"""
    model = torch._C._aoti.AOTIModelPackageLoader("{other}", "model", False, 1, -1)
    model.run([x := torch.ones(2)])
    print(tto.tvm_op("packaged::norm", {NEGATIVE!r})(x).tolist(), model.run([x])[0].tolist())
    """
    assert processes.run(code, tmp_path) == "[-1.0, -1.0] [-1.0, -1.0]"


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("model.zip", {}, r"must end in \.pt2"),
        ("none/model.pt2", {}, "cannot write .* No such file"),
        (
            "model.pt2",
            {"aot_inductor.package_cpp_only": True},
            "with Inductor's aot_inductor.package_cpp_only = True",
        ),
        ("model.pt2", {"max_autotun": True}, "no option 'max_autotun'"),
    ],
)
def test_what_package_refuses(file, options, message, tmp_path):
    exported = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
    with pytest.raises(tto.BundleError, match=message):
        tto.package(exported, tmp_path / file, inductor_configs=options)
    with pytest.raises(tto.BundleError, match=r"takes what torch\.export\.export returns, not ReLU"):
        tto.package(torch.nn.ReLU(), tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def test_an_oserror_of_the_compiler_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(torch._inductor, "aot_compile", lambda *_, **__: (tmp_path / "header.h").read_text())
    with pytest.raises(FileNotFoundError, match=r"header\.h"):
        packaged(torch.neg, (torch.ones(2),), (None,), tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def test_freezing_refuses_an_op_that_mutates(name, tmp_path):
    total = languages.Tir.accumulate(name)

    class Model(torch.nn.Module):
        def forward(self, sums, x):
            total(sums, x)
            return sums * 2

    exported = torch.export.export(Model(), (torch.ones(2), torch.ones(2)))
    for each in (exported, exported.run_decompositions({})):
        with pytest.raises(tto.BundleError, match=f"{name} with Inductor's freezing"):
            tto.package(each, tmp_path / "model.pt2", inductor_configs={"freezing": True})


def test_freezing_neither_folds_nor_merges_a_random_op(name, tmp_path):
    @tto.torch_op(name)
    def noise(x: Tensor) -> Tensor:
        return torch.rand_like(x)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(3))

        def forward(self, x):
            return noise(self.weight), noise(x), noise(x)

    x = torch.ones(3)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        exported = torch.export.export(Model(), (x,))
        path = tto.package(exported, tmp_path / "model.pt2", inductor_configs=libtorch.QUICKLY)
        for model in (torch._inductor.aoti_load_package(path), torch.compile(Model())):
            assert len({tuple(draw.tolist()) for draw in (*model(x), *model(x))}) == 6


def test_a_number_from_data_is_traced_within_its_checked_range(name):
    @tto.torch_op(name, mutates_args="cache")
    def write(cache: Tensor, x: Tensor, at: int) -> None:
        cache[at : at + x.size(0)] = x

    class Model(torch.nn.Module):
        def forward(self, cache, x, position):
            at = position.item()
            torch._check(at >= 0)
            torch._check(at + x.size(0) <= cache.size(0))
            write(cache, x, at)
            return cache.sum()

    model = torch.export.export(Model(), (torch.zeros(100), torch.ones(2), torch.tensor(3))).module()
    for at in (0, 98):
        model(cache := torch.zeros(100), torch.ones(2), torch.tensor(at))
        assert cache.nonzero().flatten().tolist() == [at, at + 1]


def test_a_dynamic_number_as_an_input_is_refused(tmp_path):
    with pytest.raises(tto.BundleError, match="input 'args_1' is a dynamic number"):
        packaged(torch.add, (torch.ones(2), 3), (None, Dim.DYNAMIC), tmp_path / "model.pt2")


@pytest.mark.gpu
def test_every_language_on_the_gpu(tmp_path, monkeypatch):
    from support import launchers

    libtorch.offer_cuda(monkeypatch, tmp_path)
    norm = tto.tvm_op("on_gpu::norm", languages.rms_norm, fuse=False)
    cuda, triton, cute = (each.axpy(f"on_gpu::{each.__name__.lower()}") for each in languages.HANDWRITTEN)
    total, launcher = (
        languages.Cuda.accumulate("on_gpu::total"),
        tto.torch_op("on_gpu::launcher", launchers.affine),
    )

    def model(x, w, sums):
        y = norm(x + 1, w)
        y = cute(triton(cuda(y, x), x, 0.5), y)
        total(sums, y.sum(0))
        return y * 2, launcher(y)

    calls = [tuple(torch.randn(shape, device="cuda") for shape in ((n, 64), 64, 64)) for n in (32, 1, 37)]
    path = packaged(model, calls[0], ({0: Dim("n", min=1, max=4096)}, None, None), tmp_path / "model.pt2")
    code = f"""
    torch.cuda.set_stream(torch.cuda.Stream())
    {RUN.format(path=path, calls=record(model, calls, tmp_path / "calls.pt"))}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(*inputs)
    print(*sorted({{event.name.split("_")[-2] for event in profile.events() if "::on_gpu" in event.name}}))
    """
    assert processes.run_with_torch_alone(code) == "cuda cute launcher norm total triton"
