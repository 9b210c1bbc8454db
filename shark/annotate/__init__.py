"""Configs: reading them, matching their entries to a model's matmuls, and reading back what was compiled."""
