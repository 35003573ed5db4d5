"""Many runs at once, and judging code against cases."""
