"""The settings, their parsers and their TOML file."""
