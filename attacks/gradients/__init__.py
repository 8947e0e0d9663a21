"""Attacks on one step of training."""
