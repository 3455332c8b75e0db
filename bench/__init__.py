"""Benchmarks, run from the checkout as ``python -m bench SUITE``. See docs/benchmarks.md."""
