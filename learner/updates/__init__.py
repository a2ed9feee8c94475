"""Compiles and runs updates, on one learner or several."""
