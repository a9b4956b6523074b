"""Benchmarks of the search and of its speed. scripts/bench runs them."""
