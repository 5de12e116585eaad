"""What the tests share.

The simulated GPU imports this package before pytest starts. The next word tells pytest not to warn
of that: PYTEST_DONT_REWRITE.
"""
