"""Scripts for those who work on fusedopt. The Makefile runs them."""
