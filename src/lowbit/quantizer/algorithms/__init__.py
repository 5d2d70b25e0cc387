"""Quantization algorithms, as functions of arrays."""
