"""A ring so small that a test's tensors fill it many times."""

from unittest import mock

from fusedopt.state.offload import ring

WINDOW_BYTES, LARGEST_WHOLE = 2**14, 2**15


def small_ring():
    return mock.patch.multiple(ring, WINDOW_BYTES=WINDOW_BYTES, LARGEST_WHOLE=LARGEST_WHOLE)
