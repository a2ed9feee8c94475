"""The explorer: environments, exploration, collecting and evaluation episodes. No JAX here."""
