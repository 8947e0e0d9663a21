"""Shows reports to people. Rendering computes nothing."""
