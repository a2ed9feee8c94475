"""From the user's request and the env's description to a `RunPlan`, and the code that it needs."""
