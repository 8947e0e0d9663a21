"""Audits of statistics releases: averaging and reconstruction."""
