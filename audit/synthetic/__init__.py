"""Audits of synthetic data: of a generator here, and of a table alone in `table`."""
