"""Real processes over gloo, on loopback."""
