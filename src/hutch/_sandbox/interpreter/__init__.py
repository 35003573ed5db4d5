"""`box.interpreter`: a kernel that keeps its variables between cells."""
