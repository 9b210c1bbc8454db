"""Choosing the number format of each op, for a stated tolerance."""
