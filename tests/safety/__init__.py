"""Bad input, interruptions and other threads never damage a run in silence."""
