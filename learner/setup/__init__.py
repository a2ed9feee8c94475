"""From the user's settings and the env's spaces to a `RunSpec`."""
