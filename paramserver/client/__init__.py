"""The user's side of a job: requests, callbacks and the display."""
