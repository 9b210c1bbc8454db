"""Fusion, and the kernels that are generated for each fused form."""
