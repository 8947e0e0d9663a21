"""Watching the real run, without changing it."""
