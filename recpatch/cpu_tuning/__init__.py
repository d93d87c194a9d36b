"""Speed-ups for particular CPUs and their allocator. None changes a result beyond rounding."""
