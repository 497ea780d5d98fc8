"""Benchmarks. Each measures the kit and its baseline in one run, and returns one JSON object."""
