"""Tests of which records a run's batches held."""
