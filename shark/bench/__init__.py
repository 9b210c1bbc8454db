"""Comparing shark with its framework and with other runtimes."""
