"""Times fusedopt beside its peers and the machine's own limit: python -m benchmarks --help"""
