"""Training experiments. Run `python -m bench.train --help`."""
