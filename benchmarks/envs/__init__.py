"""The envs, controllers and logs that the benchmarks use."""
