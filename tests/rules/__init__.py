"""Each rule computes its paper's mathematics, and the rule language means what it says."""
