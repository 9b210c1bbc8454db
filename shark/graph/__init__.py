"""Linalg IR as a graph of tensors, each defined by an expression for one of its elements."""
