"""Noise that is the same in every fresh run, in any function under audit."""
