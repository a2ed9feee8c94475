"""Messages between ranks, MPI and heartbeats."""
