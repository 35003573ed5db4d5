"""Many runs at once: scheduling, job and result files, and Ray."""
