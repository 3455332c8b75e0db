"""Whole jobs in Transformers, PyTorch, JAX and our layers, with us and without."""

MODULES = ("models", "passes", "patch", "dropin", "jax", "layers")
