"""What the learner and the explorers share."""

VERSION = "0.1.0"
