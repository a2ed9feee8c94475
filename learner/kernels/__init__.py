"""Fused kernels in C for the dense layers and the optimiser's step, with their plain JAX forms."""
