"""The exit statuses that are hutch's own. They follow `timeout`, Docker and the shell."""

TIMED_OUT = 124
HUTCH_FAILED = 125
INTERRUPTED = 130
OUT_OF_MEMORY = 137
PIPE_CLOSED = 141
