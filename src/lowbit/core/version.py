"""The package's version. It is a constant because a source tree that is not installed has no package metadata."""

__version__ = "0.1.0"
