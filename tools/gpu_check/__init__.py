"""Everything that needs a real GPU, for a rented machine with no network: `make gpu-check`.

It comes in two rounds of under ten minutes, and each works on a fresh machine.
README.md is its manual.

    __main__.py  the command line
    rounds.py    what runs, in which order, and with what share of the time
    running.py   runs the parts, writes down what happens, and ends all that they start
    build.py     builds the native module and the libraries in place
    plugin.py    has pytest take the tests in a useful order, and print each failure at once
"""
