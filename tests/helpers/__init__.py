"""What the tests share. Their envs are in `toys.py`, a name that stored runs refer to."""
