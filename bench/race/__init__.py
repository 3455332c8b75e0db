"""This build against another, in turns, and whether their bits agree."""

MODULES = ("builds",)
