"""Claims, evidence, the judge, and one audit for each kind of target."""
