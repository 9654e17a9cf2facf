"""Nested cross-validation of a banded ridge model: its specification, its run and its result."""
