"""The model graph: its operations, how it is built and rewritten, and what a back end does with it."""
