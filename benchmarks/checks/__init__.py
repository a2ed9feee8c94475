"""Checks that pass or fail, and are too long or need too much for the tests."""
