"""Other trainers. All but `launch` run in a venv that has no paramserver."""
