"""Inference on real models."""
