"""Optional glue for trainers. Each module needs its trainer installed."""
