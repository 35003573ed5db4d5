"""`box.shell`: a bash that keeps its state between commands."""
