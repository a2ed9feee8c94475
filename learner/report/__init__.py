"""What a run tells: its counts, its JSON lines and its TensorBoard stream."""
