"""What a rule's per-element state holds, which decides how it is stored in eight bits."""

from enum import Enum


class Contents(Enum):
    """What a per-element state holds. `Rule.holds` declares it, to allow 8-bit storage.

    SIGNED is for values of either sign, such as a momentum. SQUARES is for a state by whose root
    the rule divides, such as Adam's `exp_avg_sq`. MAGNITUDES is for a state by which the rule
    divides directly, such as Adamax's `exp_inf`. The last two must never be negative.
    """

    #: Values of either sign, such as a momentum. Zero is exact, and small values may round to it.
    SIGNED = "signed"
    #: An average or a sum of squares, by whose root the rule divides. Values that are tiny beside
    #: their neighbours are raised, so that the divisor is never too small.
    SQUARES = "squares"
    #: A divisor whose root is not taken, such as a largest magnitude. Tiny values are raised too.
    MAGNITUDES = "magnitudes"


SIGNED, SQUARES, MAGNITUDES = Contents
