"""Arrow columns as typed values: ids, numbers, times and lists."""
