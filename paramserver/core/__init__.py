"""What the learner and the explorers both speak."""

VERSION = "0.1.0"
