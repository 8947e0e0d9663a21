"""Many audits from one file, under one significance budget."""
