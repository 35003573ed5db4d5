"""Running one command, in five stages: `options`, `plan`, `launch`, `collect` and `result`.

`_sandbox.run` calls them in that order. The other modules here are their parts.
"""
