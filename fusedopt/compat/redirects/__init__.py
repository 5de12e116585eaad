"""Makes other libraries' imports give fusedopt's classes, in a process and in its children."""
