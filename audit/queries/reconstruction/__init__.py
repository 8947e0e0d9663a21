"""Recovers a whole secret column, from a live service or from published counts."""
