"""Prints traced rules as C++ and as Triton."""
