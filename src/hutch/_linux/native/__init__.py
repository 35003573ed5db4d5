"""What runs in the helper processes and guests of `native`."""
