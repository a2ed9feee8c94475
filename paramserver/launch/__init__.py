"""Starts ranks, and gives each its role."""
