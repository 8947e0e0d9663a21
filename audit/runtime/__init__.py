"""Runs the user's code: isolated, seeded, here or on workers."""
