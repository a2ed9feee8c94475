"""Envs around simulators that own their main loop."""
