"""Compares a shrunken copy of each model type in Transformers with its "eager" self."""
