"""Builds, checks, isolates and batches the user's envs."""
