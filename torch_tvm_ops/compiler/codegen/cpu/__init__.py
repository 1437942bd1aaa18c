"""Kernels for the CPU. They are written as LLVM's IR, with vectors spelled out, so that no compiler's
heuristics decide whether a loop is vectorised.

| File | Job |
|---|---|
| llvm.py | One function's text: values, instructions, branches and loops |
| functions.py | exp, log, tanh, erf and their kin, on vectors |
| arithmetic.py | The graph's operations and casts |
| memory.py | Loads and stores of a vector's lanes, wherever they lie |
| code.py | What rules write with: nodes to values, and sweeps along an axis |
| nest.py | A group as loops, and the share of them that a thread takes |
| reductions.py | Totals' dtypes, and the parts that a long reduction is cut into |
| stash.py | Keeps a costly value from one pass over a row for the next |
"""
