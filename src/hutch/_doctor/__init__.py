"""Finding out, by trying, what each backend holds back on this machine."""
