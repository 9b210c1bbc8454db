"""Examples to run with `python -m`."""
