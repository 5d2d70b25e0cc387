"""Calibration samples, and their passage through a model."""
