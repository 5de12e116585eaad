"""Master weights, dtypes and 8-bit state hold the values that they promise."""
