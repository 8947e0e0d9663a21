"""Audits of trained models: a training function, a finished model, or only its predictions."""
