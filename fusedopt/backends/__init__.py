"""The back ends that run rules, the interface that they share, and the choice among them."""
