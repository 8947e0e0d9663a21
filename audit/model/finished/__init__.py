"""Audits of one given model, whose members no coins chose: risk figures, and no verdict."""
