"""Each vision family's preprocessing."""
