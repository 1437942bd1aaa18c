"""Finds and runs the C, C++ and CUDA compilers. Source in, bytes out."""
