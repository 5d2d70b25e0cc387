"""Safetensors files: finding, checking, mapping and writing them."""
