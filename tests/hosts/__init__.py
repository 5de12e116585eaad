"""fusedopt in place of other libraries, and inside the real training frameworks."""
