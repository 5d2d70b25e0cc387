"""Model families. Each describes itself as a graph, with no reference to a device or a file format."""

from lowbit.models.registry import Architecture, read_architecture
from lowbit.models.vision import VisionEncoder

__all__ = ["Architecture", "VisionEncoder", "read_architecture"]
