"""The audit of scores that another system produced."""
