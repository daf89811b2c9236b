"""Benchmarks, and the inputs that they share with the tests."""
