"""Reads each kind of private file as records, and writes it back with others."""
