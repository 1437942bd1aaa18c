"""Softmax, norms, pooling and the rest, defined once on the graph, with PyTorch's names and numerics.

An operator is a plain function from tensors and Python values to tensors. A frontend reads its own
spelling of a call, and calls one of these. They all keep to the same rules:

- A `dim` may count from the end. Where several are taken, None means all of them.
- A float narrower than 32 bits is widened, computed on, and rounded once, at the end.
- Nothing is promoted: the sum of int32 is int32. A frontend that promotes casts the operands first.
- One that demands something of its operands' sizes takes a `Sizes` first, which records the demand.
- What cannot be built raises `Unsupported`. The frontend adds the operator's name and the user's line.
- A gradient is derived from the formula. Only a call to ATen needs a `pullback` of its own.
  If that reads a result which the operator does not return, mark it in `sizes.landmarks`, so it is saved.
"""
