"""The central replay memory, and the ways to draw batches from it."""
