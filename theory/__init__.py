"""Curves, conversions, composition, calibration and interval bounds. Pure numerics."""
