"""Loading and choosing a backend."""
