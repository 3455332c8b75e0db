"""Whole jobs in Transformers, PyTorch, JAX and our layers, with us and without."""

MODULES = ("everyday", "models", "patch", "dropin", "jax", "layers")
