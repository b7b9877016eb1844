"""The perf harness behind `aiter-like bench`. docs/benchmarks.md gives the method.

A family's rows are the list `ROWS` in `testing/<family>/bench.py`.
"""
