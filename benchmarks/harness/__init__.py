"""Shared by all benchmarks: options, data sets, models, caching, timing and reporting."""
