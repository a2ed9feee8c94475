"""Speed. Run these with nothing else on the machine."""
