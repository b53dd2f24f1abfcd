"""The examples and the README's code."""
