"""Tests of the benchmarks, and throughput from commit to commit."""
