"""The policy in NumPy, and its file."""
