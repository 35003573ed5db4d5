"""What is behind `hutch.tools`. Each tool is one coroutine, which runs on hutch's loop."""
