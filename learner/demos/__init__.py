"""Reads demonstrations and logs into rows of the replay."""
