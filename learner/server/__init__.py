"""Weights, credit and the update ratio. Nothing here does I/O."""
