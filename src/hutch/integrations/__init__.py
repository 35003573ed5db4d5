"""hutch in the form that each agent framework expects. Each module needs its own extra."""
