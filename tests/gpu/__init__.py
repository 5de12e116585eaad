"""What only a GPU has: streams, graphs and several devices. The GPU may be real or simulated."""
