"""Triton kernels. Rows may have any stride, but their values are adjacent. Sums are float32 or exact."""
