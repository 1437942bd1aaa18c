"""What the name "tvm_ops" stands for. torch imports this when a program asks for that back end, which is
seconds before Dynamo has a graph for it, so what needs no graph is started here."""

from torch_tvm_ops.builder import runtime, tvm_patches

from .backend import compile_graph

__all__ = ["compile_graph"]

runtime.start_building()
tvm_patches.start_reading_symbols()
