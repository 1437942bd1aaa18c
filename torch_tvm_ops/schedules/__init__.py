"""Turns a graph into thread-bound TIR, by one rule for each pattern, and compiles it with TVM."""
