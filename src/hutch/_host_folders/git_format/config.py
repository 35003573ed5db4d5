"""Git's configuration files, and which of their settings cannot make git run a program."""

import os
import re
from typing import NamedTuple

_BOM = "\ufeff"
_BLANK = re.compile(r"(?>[ \t\r\n]|[#;][^\n]*)*+")
_HEADER = re.compile(r'\[([A-Za-z0-9.-]+)(?:[ \t\r]+"((?>[^"\\\n]|\\.)*+)")?\]')
_ESCAPE = r'\\[\ntbn\\"]'
_SETTING = re.compile(
    r"([A-Za-z][A-Za-z0-9-]*)[ \t]*"
    rf'(?:=((?>[^"\\\n#;]|{_ESCAPE}|"(?>[^"\\\n]|{_ESCAPE})*+")*+)(?:[#;][^\n]*)?)?\n'
)
_PIECE = re.compile(r'\\.|"|[ \t\r]+|[^\\" \t\r]+', re.DOTALL)
_UNESCAPED = {"\\\n": "", "\\t": "\t", "\\b": "\b", "\\n": "\n", "\\\\": "\\", '\\"': '"'}
_ESCAPED = {ord(plain): escape for escape, plain in _UNESCAPED.items() if plain}

_ANY = r"(?s).*"
# Any other scheme, and `name::address`, runs a helper program.
_REMOTE = r"(?:https?|ssh|git|file)://.*|(?![A-Za-z0-9+.-]*(?:::|://)).*"
_HARMLESS = {
    r"core\.(repositoryformatversion|bare|filemode|symlinks|ignorecase|precomposeunicode)": _ANY,
    r"core\.(logallrefupdates|autocrlf|safecrlf|eol|quotepath|abbrev|whitespace|longpaths)": _ANY,
    r"core\.(sparsecheckout|sparsecheckoutcone|compression|untrackedcache|preloadindex)": _ANY,
    r"core\.fsmonitor|(commit|tag)\.gpgsign|index\.sparse": "false",
    r"extensions\.(objectformat|worktreeconfig|relativeworktrees|preciousobjects)": _ANY,
    r"extensions\.refstorage": "files|reftable",
    r"(user|author|committer)\.(name|email)|init\.defaultbranch|(color|advice)\..+": _ANY,
    r"(remote|submodule)\..+\.(url|pushurl)|branch\..+\.(remote|pushremote)": _REMOTE,
    r"remote\.pushdefault|extensions\.partialclone": _REMOTE,
    r"remote\.[\w./-]+\.(fetch|push|mirror|tagopt|prune|promisor|partialclonefilter)": _ANY,
    r"branch\..+\.(merge|rebase|description)|submodule\.(.+\.)?active|submodule\..+\.branch": _ANY,
    r"submodule\..+\.update": "checkout|rebase|merge|none",
    r"pull\.(rebase|ff)|push\.(default|autosetupremote)|fetch\.prune|rerere\.enabled": _ANY,
    r"merge\.(ff|conflictstyle)|rebase\.(autostash|autosquash)|diff\.(renames|algorithm)": _ANY,
    r"(gc|maintenance)\.auto|status\.showuntrackedfiles|lfs\.repositoryformatversion": _ANY,
}


class Setting(NamedTuple):
    key: str
    """As `git config --list` spells it: in lower case, but for the subsection."""
    value: str | None


class Config(NamedTuple):
    settings: list[Setting]
    is_whole: bool
    """If not, `settings` are those before the first line that could not be read."""


def parse(content: bytes) -> Config:
    # Git cuts a key at a NUL, so that `[core "pager\0"]` would set core.pager.
    readable, nul, _ = content.partition(b"\0")
    text = os.fsdecode(readable).removeprefix(_BOM).replace("\r\n", "\n") + "\n\n"
    settings: list[Setting] = []
    section, position = "", 0
    while (blank := _BLANK.match(text, position)) and blank.end() < len(text):
        if found := _HEADER.match(text, blank.end()):
            subsection = "" if found[2] is None else "." + re.sub(r"\\(.)", r"\1", found[2])
            section = found[1].lower() + subsection
        elif section and (found := _SETTING.match(text, blank.end())):
            value = None if found[2] is None else _unquote(found[2])
            settings.append(Setting(f"{section}.{found[1].lower()}", value))
        else:
            return Config(settings, is_whole=False)
        position = found.end()
    return Config(settings, is_whole=not nul)


def serialize(settings: list[Setting]) -> bytes:
    lines, last_header = [], ""
    for key, value in settings:
        group, _, name = key.rpartition(".")
        section, dot, subsection = group.partition(".")
        subsection = re.sub(r'["\\]', r"\\\g<0>", subsection)
        header = f'[{section} "{subsection}"]' if dot else f"[{section}]"
        if header != last_header:
            lines.append(last_header := header)
        lines.append(f"\t{name}" if value is None else f'\t{name} = "{value.translate(_ESCAPED)}"')
    return os.fsencode("".join(f"{line}\n" for line in lines))


def is_harmless(setting: Setting) -> bool:
    if ".-" in setting.key or (setting.value or "").startswith("-"):
        return False  # git passes some names on to other commands, where it would be an option
    return any(
        re.fullmatch(key, setting.key) and re.fullmatch(value, setting.value or "")
        for key, value in _HARMLESS.items()
    )


def _unquote(raw: str) -> str:
    pieces: list[str] = []
    kept, quoted = 0, False  # spaces at the ends count only within quotes
    for piece in _PIECE.findall(raw):
        if piece[0] in " \t\r" and not quoted:
            pieces += [piece] if pieces else []
            continue
        if piece == '"':
            quoted = not quoted
        elif plain := _UNESCAPED.get(piece, piece):
            pieces.append(plain)
        kept = len(pieces)
    return "".join(pieces[:kept])
