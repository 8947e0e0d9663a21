"""Claims, evidence, the judge and reports."""
