"""The optimizers, with a file for each family: its paper, its rule and its classes."""
