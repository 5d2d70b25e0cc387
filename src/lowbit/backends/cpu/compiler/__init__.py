"""The language that kernels are written in, and its compilation to cached machine code."""
