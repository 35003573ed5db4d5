"""One sandbox from its start to its end. `core` drives the parts that the other modules hold."""
