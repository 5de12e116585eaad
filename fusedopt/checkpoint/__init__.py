"""Saving and loading: state dicts, sharded checkpoints, other libraries' files and pickles."""
