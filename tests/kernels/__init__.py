"""What the kernels compute, on every backend."""
