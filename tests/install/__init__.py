"""Building and installing."""
