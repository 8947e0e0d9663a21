"""What a guarantee allows, and how much of a budget is spent."""
