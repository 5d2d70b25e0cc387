"""The CPU back end: Numba kernels, replayed from a command buffer on a thread pool."""
