"""The server's end of the link that `hutch.Remote` makes."""
