r"""The part of a shell that runs in bash, and the lines that the host sends to it.

Bash is interactive, for only then does it outlive an interrupt or an error. Its own standard
input is the side channel, and its prompts and job notices go to /dev/null. Commands alone get
the terminal. Bash answers on the side channel, a line at a time:

    outdated V      its only message, if its version is below 4.2
    started N [m]   command N has begun, and may now be interrupted; m if job control is on
    idle N STATUS   the reply to status query N: nothing runs, and the last command ended so
    restarting      bash is about to replace itself, and waits for `restart`
"""

import re
from string import Template

from hutch._model import signals
from hutch._sandbox.options import to_bytes

ABORT = signals.SIGURG
"""Makes bash abort its command even if that traps SIGINT. Other programs ignore it."""

ENVIRONMENT = {"TERM": "dumb", "PAGER": "cat", "GIT_PAGER": "cat", "MANPAGER": "cat"}

_HIGHEST_DESCRIPTOR = 62  # far from those that scripts use, and below those of `<(...)`
_PIECE = 2**17
_CODE = re.compile(r"^[ \t]*[^ \t\n#]", re.MULTILINE)


class _Template(Template):
    delimiter = "%%"


_BASH = "--norc --noprofile --noediting +o history +H -i"

# It waits for a line, because bash remembers the terminal's modes as it finds them.
_LAUNCH = (
    "read -r <&3; [[ $BASH_VERSION == [0-3].* || $BASH_VERSION == 4.[01].* ]] && "
    '{ echo "outdated $BASH_VERSION" >&3; exit; }; '
    f'exec "$0" {_BASH} %%side<&3 %%input<&0 %%errors>&2 0<&3 3<&- 2>/dev/null'
)

# Builtins are called through `builtin`, as the code may define functions of the same names.
_SETUP = r"""
builtin unset HISTFILE MAILCHECK
builtin set -E
builtin shopt -u promptvars
builtin readonly __hutch_bash=$BASH

# A command runs as PROMPT_COMMAND: there, and only there, bash keeps quiet about jobs.
# Setting LINENO makes error messages count from the command's first line.
builtin readonly __hutch_first_line=$'{ __hutch_begin && \\builtin :; } 2>/dev/null\n'
builtin readonly __hutch_run='\builtin unset PROMPT_COMMAND; {
    \builtin eval "$__hutch_first_line$__hutch_command${0:LINENO=0,0:0}"
    { __hutch_status=$?; __hutch_pause; } >/dev/null 2>&1
    \command exec %%errors>&2
} <&%%input 2>&%%errors; __hutch_check_keyboard'

# The interrupt takes effect after this trap. From within it, an ERR trap that it had broken into
# would count as running for ever. Where a broker vets `kill`, the next signal can make it complain.
# It is set only while a command runs: in the middle of a line it would derail bash's parser.
builtin readonly __hutch_on_abort='{ __hutch_pause; __hutch_aborted=1; } 2>/dev/null; '\
'\builtin trap - INT; \builtin kill -INT "$$" 2>/dev/null'

# The code may have closed the copy from which bash restores its standard input.
__hutch_check_keyboard() {
    { builtin :; } 9<&0 && [[ ! -t 0 ]] && builtin return
    command exec 2>/dev/null && command exec <&%%side || builtin exit "$__hutch_status"
}

# In one piece: interrupted before the line's end, bash would flush it to the terminal later.
__hutch_say() { builtin printf %s "$1"$'\n'; }

# A command comes in pieces, since the parser takes fifty times a line's size. They are not
# written as $'...', which takes it quadratic time if there are many quotes.
__hutch_add() {
    builtin printf -v __hutch_piece %b "$1"
    __hutch_command+=$__hutch_piece
}

__hutch_accept() {
    __hutch_stdin=$2
    __hutch_previous=${__hutch_status-0} __hutch_status=130
    command exec %%side<&0 %%output>&1
    { builtin :; } <&%%input 2>&%%errors || command exec %%input<>/dev/tty %%errors>&%%input
    __hutch_number=$1
}

# Gives back `$?`, and the options that hutch's own lines run without.
__hutch_begin() {
    builtin unset __hutch_command __hutch_piece
    builtin trap "$__hutch_on_abort" URG
    __hutch_say "started $__hutch_number ${-//[^m]}" >&%%side
    if [[ -n $__hutch_stdin ]] && ! command exec <"$__hutch_stdin"; then
        builtin echo "hutch: cannot make a pipe for stdin=" >&%%errors
        __hutch_status=126
        __hutch_abort
    fi
    __hutch_paused=
    [[ -z ${__hutch_options-} ]] || builtin set "-$__hutch_options"
    builtin return "$__hutch_previous"
}

__hutch_pause() {
    builtin trap - URG
    [[ -n ${__hutch_paused-} ]] || __hutch_options=${-//[^aevx]}
    builtin set +aevxt +o vi +o emacs
    builtin export -n __hutch_status __hutch_options
    builtin unset TMOUT PROMPT_COMMAND
    __hutch_paused=1
}

__hutch_answer() {
    builtin enable : echo eval exec kill printf return set trap unset
    __hutch_pause
    __hutch_aborted=
    __hutch_say "idle $1 ${__hutch_status-0}" >&0
}

__hutch_abort() {
    __hutch_pause
    __hutch_aborted=1
    builtin trap - INT
    builtin kill -INT "$$"
    builtin :  # a trap forgets an interrupt that comes during its last command
}

# Under `set -e`, abort the command just before bash would exit.
__hutch_on_error() {
    [[ $- == *e* && $BASHPID == "$$" ]] || builtin return 0
    __hutch_status=$1
    __hutch_abort
}

# Under `set -e` a bad expansion or a syntax error ends bash with no ERR trap, and nothing can stop
# it. Before version 5, so does aborting a command. So it hands its state to a new bash in the
# same process. It first waits for the host to stop interrupting, which would lose that state.
__hutch_on_exit() {
    [[ $BASHPID == "$$" ]] || builtin return 0
    if [[ -z ${__hutch_aborted-} ]]; then
        [[ $- == *e* ]] || builtin return 0
        # `exit` is meant. Some versions have by now gone back to the line that submitted it.
        [[ $2 =~ ^((builtin|command)\ )?exit($|\ )|__hutch_run ]] && builtin return 0
        __hutch_status=$1
    fi
    builtin trap '' INT
    __hutch_pause
    __hutch_aborted=
    __hutch_say restarting >&%%side
    while IFS= builtin read -r __hutch_line && [[ $__hutch_line != '%%go' ]]; do
        builtin :
    done <&%%side
    builtin trap - INT
    __hutch_state=$(__hutch_describe)
    builtin exec "$__hutch_bash" %%flags %%state<<<"$__hutch_state" <&%%side >&%%output
}

__hutch_describe() {
    IFS=$'\n'
    for __hutch_name in $(builtin compgen -v); do
        case $__hutch_name in
            IFS | BASH* | FUNCNAME | GROUPS | DIRSTACK | LINENO | *RANDOM | EPOCH* | _) ;;
            *) builtin declare -p "$__hutch_name" ;;
        esac
    done
    builtin shopt -p
    builtin declare -f
    builtin alias -p
    builtin set +o
    builtin trap -p ERR
}

builtin readonly -f $(builtin compgen -A function __hutch_)
builtin trap '{ __hutch_on_error "$?"; } 2>/dev/null' ERR
builtin trap '{ __hutch_on_exit "$?" "$BASH_COMMAND"; } 2>/dev/null' EXIT
"""

_GO = "# restart"
_RESTORE = "builtin source /dev/fd/%%state; command exec %%state<&-\n"

# In POSIX mode `unset` is found ahead of any function.
_RECLAIM_BUILTIN = (
    rb"__hutch_sane=; \builtin printf -v __hutch_sane 1 >/dev/null; [[ $__hutch_sane ]] || "
    rb"{ POSIXLY_CORRECT=1; \unset -f builtin; \unset POSIXLY_CORRECT; }; "
)


class BashScript:
    """The text for one bash, whose own descriptors must lie below its limit of open files."""

    def __init__(self, open_files: int | None) -> None:
        top = min(_HIGHEST_DESCRIPTOR + 1, open_files or _HIGHEST_DESCRIPTOR + 1)
        names = ("side", "input", "output", "errors", "state")
        values = {name: str(top - place) for place, name in enumerate(names, 1)}
        values |= {"flags": _BASH, "go": _GO}
        self.launch = _Template(_LAUNCH).substitute(values)
        self.setup = _Template(_SETUP).substitute(values).encode()
        self.restart = _Template(f"\n{_GO}\n{_SETUP}{_RESTORE}").substitute(values).encode()


def command_line(number: int, command: str, stdin: str | None) -> bytes:
    if not _CODE.search(command):
        command = r"\builtin :"  # or it would pass on the status of the one before
    text = to_bytes(command)
    pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
    return (
        b"__hutch_command=; "
        + b"\n".join(b"__hutch_add '%b'" % _escaped(piece) for piece in pieces)
        + b"; __hutch_accept %d %b; " % (number, _quoted(stdin or ""))
        # PROMPT_COMMAND may have been made read-only.
        + rb'\builtin printf -v PROMPT_COMMAND %s "$__hutch_run" || \builtin eval "$__hutch_run"'
        + b"\n"
    )


def status_query(number: int) -> bytes:
    """Bash reads it only when nothing runs. It begins by ending any line that was cut short."""
    return b"\n%b__hutch_answer %d\n" % (_RECLAIM_BUILTIN, number)


def additions(variables: list[tuple[str, str, str]]) -> bytes:
    """Put more at the front of each variable that lacks it."""
    line = rb'[[ ${%b-} == *%b* ]] || \builtin export %b=%b"${%b:+%b$%b}"'
    lines = []
    for text, more, separator in variables:
        name, quoted = text.encode(), _quoted(more)
        lines.append(line % (name, quoted, name, quoted, name, separator.encode(), name))
    return b"\n%b\n" % b"\n".join(lines)


def _quoted(text: str) -> bytes:
    return b"$'%b'" % _escaped(to_bytes(text))


def _escaped(text: bytes) -> bytes:
    """Printable ASCII with no quote, whatever bash's locale is."""
    escaped = text.decode("latin-1").encode("unicode_escape")
    return escaped.replace(b"'", rb"\x27").replace(b"!", rb"\x21")
