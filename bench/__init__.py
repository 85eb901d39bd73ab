"""Benchmarks. `python -m bench [NAME...]` prints each one's table as Markdown."""
