"""Small inputs on which fused optimizers are known to do silent damage.

`make faults` removes the defence behind each kind, and expects these tests to notice.
"""
