"""The tensors in which each quantization format stores a linear layer."""
