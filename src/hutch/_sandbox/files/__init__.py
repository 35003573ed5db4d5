"""`box.files`, snapshots and forks."""
