"""One module for each study. Its `draw(results)` yields named figures from results.csv alone."""
