"""The CPU's kernels, each written once for every instruction set."""
