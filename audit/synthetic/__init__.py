"""Audits of synthetic data: a verdict on a generator, or risk figures for one table."""
