"""Running a step: the optimizer protocol, clipping and skipping."""
