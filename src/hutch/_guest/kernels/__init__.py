"""Programs that the host sends into a sandbox as text. They are never imported.

They run on whatever the sandbox has, from Python 3.8 and Node 18 on. Each message is a line of
JSON. A newline goes before it too, so that one which was cut short cannot spoil the next.

    host → kernel    {cell, code, variables, max_text, max_rich}
    kernel → host    {say: "ready"}, and for each cell "began", any "output", and "done"
    code → host      {call, name, args, kwargs}
    host → code      {call, value} or {call, error, message}
"""
