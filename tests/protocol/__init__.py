"""The classes behave as a `torch.optim.Optimizer` must, and their own methods as documented."""
