"""Audits a whole script by replaying it on other records, with its coins and noisy sums held."""
