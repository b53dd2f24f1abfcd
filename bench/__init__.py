"""Speed benchmarks and training experiments."""
