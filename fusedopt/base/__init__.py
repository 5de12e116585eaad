"""`FusedOptimizer`, and what its subclasses declare themselves with."""
