"""What runs in the helper processes and guests of `landlock`, and their filter."""
