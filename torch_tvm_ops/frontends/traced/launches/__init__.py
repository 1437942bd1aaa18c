"""Triton kernels that a traced function launches the ordinary way, as `kernel[grid](...)`.

| File | Job |
|---|---|
| launch.py | A launch as plain data, and the operator that stands for it in a trace |
| addresses.py | What `data_ptr()` gives while tracing |
| recording.py | From a launch's arguments to that operator, and its writes back into the tensors |
| interception.py | Takes the place of Triton's launcher and autotuner |
| lowering.py | That operator as a call in the graph, which writes in place where it may |
| choices.py | What the tuner is told of an autotuned one |
| emission.py | The host code of a launch |

A kernel may address any of the memory that an argument points into. So a launch takes and gives roots: the
tensors that own their memory, of which its arguments are views.
"""
