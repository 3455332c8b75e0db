"""The classes that pickles of 0.2.0 name here."""

from ._cache.stored import StoredLayer, StoredSlidingLayer

__all__ = ["StoredLayer", "StoredSlidingLayer"]
