"""Speed-ups for particular processors and for memory allocation on the CPU.

None of them changes a result by more than rounding.
"""
