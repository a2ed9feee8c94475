"""Observations and actions as columns of numbers."""
