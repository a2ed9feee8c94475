"""How well runs learn. Several can go side by side, each with its own --only."""
