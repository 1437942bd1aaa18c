"""Kernels written by hand in CUDA, Triton or CuteDSL: how each is compiled, checked and launched."""
