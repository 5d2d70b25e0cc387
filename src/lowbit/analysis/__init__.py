"""Inspecting, evaluating and benchmarking a model."""
