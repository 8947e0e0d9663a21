"""The risks and the utility of one synthetic table, without its generator."""
