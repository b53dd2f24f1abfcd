"""AdaCN above its kernels."""
