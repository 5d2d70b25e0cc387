"""The eager PyTorch back end."""
