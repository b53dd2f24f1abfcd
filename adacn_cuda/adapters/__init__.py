"""Optional glue that makes AdaCubic right in trainers. Each module needs its trainer installed."""
