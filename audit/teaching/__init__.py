"""Targets of known privacy, to attack and to learn from."""
