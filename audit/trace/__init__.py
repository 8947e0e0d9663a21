"""Owns a target's random draws, to measure what its noise hides. It knows no kind of audit."""
