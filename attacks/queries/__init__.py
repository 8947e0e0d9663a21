"""Attacks on the answers to many queries."""
