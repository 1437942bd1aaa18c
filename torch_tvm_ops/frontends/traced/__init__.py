"""A PyTorch function as an op. torch traces it to ATen's operators, and those are lowered to the graph.

| File | Job |
|---|---|
| annotations.py | The op's schema, from the function's |
| stand_ins.py | Fake tensors and symbolic numbers for a call's arguments |
| capture.py, apart.py | Run the function on those, under `make_fx`, in another thread |
| numbers.py | Has those numbers act as plain ones |
| writes.py | Who owns each piece of memory, and may write there |
| layouts.py | Keeps eager's strides through operators that work in place |
| refusals.py | What a function may not do, and the error that says so |
| decompositions.py | The operators that torch spells out in simpler ones while it traces |
| fakes.py, early_decompositions.py | Correct torch where its traces differ from eager |
| formulas.py | torch's symbolic numbers and guards as our expressions |
| steps.py | The graph as plain data |
| header.py | The signature of the calls that it holds for |
| lowering.py, rules/ | Steps to a graph. One that has no rule becomes a call. |
| memory.py | Where each tensor lies, so that a call and the caller see eager's strides |
| launches/ | The Triton kernels that a function launches |
| others.py, callees.py | The ops of ours that a function calls, and how those are opened |
| function.py, recipe.py | A function with its traces, and the build of one |
| joint.py, cut.py, replay.py | The functions that serve its gradient, and what one saves for the other |

Only annotations.py, others.py and function.py are light to import, so the rest waits for the first call.
"""
