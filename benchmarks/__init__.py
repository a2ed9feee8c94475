"""Measures the figures of the manual. `python -m benchmarks` lists what there is."""
