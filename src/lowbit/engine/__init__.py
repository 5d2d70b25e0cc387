"""The scheduler, cache blocks and the step."""
