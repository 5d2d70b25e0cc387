"""Calibration, algorithms and the quality report."""
