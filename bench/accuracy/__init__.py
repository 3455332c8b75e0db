"""Rounding errors, and what lower precisions and integer caches do to real models."""

MODULES = ("rounding", "models")
