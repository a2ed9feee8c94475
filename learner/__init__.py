"""Rank 0: the replay, the updates, the parameter server and every file of a run."""
