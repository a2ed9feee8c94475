"""msgpack, checksummed files and migrations."""
