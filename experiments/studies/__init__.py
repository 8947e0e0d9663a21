"""One module for each study. Its `measure(run)` yields the rows of results.csv."""
