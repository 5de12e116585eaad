"""Every back end gives the reference's bits, and the right one is compiled, found and chosen."""
