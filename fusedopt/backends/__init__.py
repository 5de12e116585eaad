"""The executors of rules, and the choice among them."""
