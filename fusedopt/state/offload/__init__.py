"""Tensors that live in the host's memory while a GPU works on them: state, and gradients."""
