"""What runs just before `bwrap`, and just after."""
