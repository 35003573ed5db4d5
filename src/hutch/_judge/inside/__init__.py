"""The judge's harness: source that is sent into a sandbox to run a solution there."""
