"""One model on several ranks: how they start and communicate. Only `communicator` imports torch."""
