"""When to evaluate, and which policy is the best."""
