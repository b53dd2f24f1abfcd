"""AdaCubic above its fast."""
