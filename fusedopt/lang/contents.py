"""What a rule's per-element state holds, which decides how it is stored in eight bits."""

from enum import Enum


class Contents(Enum):
    #: Values of either sign, such as a momentum. Zero is exact, and small values may round to it.
    SIGNED = "signed"
    #: An average or a sum of squares, by whose root the rule divides. Values that are tiny beside
    #: their neighbours are raised, so that the divisor is never too small.
    SQUARES = "squares"
    #: The same for a divisor whose root is not taken, such as a largest magnitude.
    MAGNITUDES = "magnitudes"


SIGNED, SQUARES, MAGNITUDES = Contents
