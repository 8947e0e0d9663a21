"""Attacks on the outputs of any function."""
