"""Classifying a command by its words: which program it runs, and which rule it breaks."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from hutch._validate.paths import is_critical, is_device

# Programs that run the rest of their words, each with its flags that take a value.
_WRAPPERS = {
    "sudo": "-u -g -h -p -C -D -U --user --group",
    "doas": "-u -C",
    "pkexec": "--user",
    "env": "-u -C",
    "nice": "-n",
    "ionice": "-c -n",
    "timeout": "-k -s",
    "xargs": "-a -d -E -I -L -n -P -s",
    "exec": "-a",
    **dict.fromkeys(("builtin", "busybox", "command", "nohup", "setsid", "stdbuf", "time"), ""),
}
_MAX_WRAPPERS = 8
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*\+?=")
_DURATION = re.compile(r"[\d.]+[smhd]?")
_FORMATTERS = ("mkfs", "mke2fs", "mkswap", "wipefs", "blkdiscard", "shred", "tee")


def name_of(words: Sequence[str]) -> str:
    return posixpath.basename(words[0])


def layers(words: Sequence[str]) -> Iterator[Sequence[str]]:
    """`sudo nice rm x`, then `nice rm x`, then `rm x`."""
    at = 0
    for _ in range(_MAX_WRAPPERS):
        while at < len(words) and _ASSIGNMENT.match(words[at]):
            at += 1
        if at >= len(words):
            return
        yield (rest := words[at:])
        name = name_of(rest)
        if name not in _WRAPPERS or (name == "command" and {"-v", "-V"} & set(rest[1:2])):
            return
        at += 1
        while at < len(words) and (words[at].startswith("-") or _DURATION.fullmatch(words[at])):
            at += 2 if words[at] in _WRAPPERS[name].split() else 1


def broken_rule(words: Sequence[str]) -> str | None:
    arguments = words[1:]
    operands = [word for word in arguments if not word.startswith("-")]
    match name_of(words).partition(".")[0]:
        case "sudo" | "doas" | "su" | "pkexec":
            return "privilege"
        case "rm" if _has_flag(arguments, "rR", "--recursive") and any(map(is_critical, operands)):
            return "delete-root"
        case "find" if _finds_all_and_deletes(arguments):
            return "delete-root"
        case "chmod" | "chown" | "chgrp" if _has_flag(arguments, "R", "--recursive"):
            system = (path for path in operands if path.startswith("/"))
            return "system-permissions" if any(map(is_critical, system)) else None
        case "dd" if any(word.startswith("of=") and is_device(word[3:]) for word in operands):
            return "device-write"
        case "cp" if operands and is_device(operands[-1]):
            return "device-write"
        case name if name in _FORMATTERS and any(map(is_device, operands)):
            return "device-write"
        case "shutdown" | "reboot" | "halt" | "poweroff" | "killall5":
            return "shutdown"
        case "systemctl" if {"reboot", "halt", "poweroff"} & set(operands[:1]):
            return "shutdown"
        case "kill" if "-1" in arguments[1:]:
            return "shutdown"
        case "nc" | "ncat" | "netcat" if {"-e", "-c", "--exec", "--sh-exec"} & set(arguments):
            return "reverse-shell"
    return None


def _has_flag(arguments: Sequence[str], letters: str, long: str) -> bool:
    short = (word for word in arguments if word.startswith("-") and not word.startswith("--"))
    return long in arguments or any(letter in word for word in short for letter in letters)


def _finds_all_and_deletes(arguments: Sequence[str]) -> bool:
    narrowed = {"-name", "-iname", "-path", "-regex", "-mtime", "-empty"} & set(arguments)
    deletes = "-delete" in arguments or ("-exec" in arguments and "rm" in arguments)
    return deletes and not narrowed and is_critical(arguments[0])
