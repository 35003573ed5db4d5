"""Checking Python, through its syntax tree."""

import ast
import re
import threading
import warnings
from collections import Counter
from collections.abc import Iterator

from hutch._runtime.process_state import PerProcess
from hutch._validate.collector import IssueCollector, MalformedError, UncheckedError
from hutch._validate.paths import UNKNOWN, is_critical, is_device
from hutch._validate.shell import Snippet, check_argv

_SHELLS = re.compile(
    r"os\.(system|popen)|subprocess\.get(status)?output|asyncio\.create_subprocess_shell"
)
_SUBPROCESS = re.compile(r"subprocess\.(run|call|check_call|check_output|Popen)|pty\.spawn")
_ARGV_SECOND = re.compile(r"os\.(execvp?e?|posix_spawnp?)")
_ARGV_SPREAD = re.compile(r"os\.execlp?e?|asyncio\.create_subprocess_exec")
_DOWNLOADS = re.compile(r"urllib\.request\.urlopen|(requests|httpx)\.(get|post)")
_PATHS = re.compile(r"str|os\.fspath|os\.path\.(expanduser|expandvars|abspath)|pathlib\.\w*Path")
_EXITS_OR_WAITS = re.compile(r"os\._?exit|sys\.exit|exit|os\.wait\w*|os\.exec\w+")
# Two threads could leave the filters of `warnings` switched off.
_parsing = PerProcess(threading.Lock)
_MAX_DEPTH = 20
_MAX_NAME_LENGTH = 200
_GROWTH = 4  # a constant is read again at each use, so the total is held to a multiple of the input


def check(source: str, report: IssueCollector) -> list[Snippet]:
    try:
        with (
            _parsing.value,
            warnings.catch_warnings(action="ignore"),
        ):  # such as for "\d" in a string
            tree = ast.parse(source)
    except SyntaxError as error:
        raise MalformedError(error.lineno or 1, f"it is not valid Python: {error.msg}") from None
    except ValueError as error:
        raise MalformedError(1, f"it is not valid Python: {error}") from None
    except (RecursionError, MemoryError):  # the latter is how the parser says so
        raise UncheckedError(1, "it is nested too deeply") from None
    return _Module(tree, report, _GROWTH * len(source) + 2**16).check()


class _Module:
    def __init__(self, tree: ast.Module, report: IssueCollector, budget: int) -> None:
        self._nodes = list(ast.walk(tree))  # each before its children
        self._report = report
        self._budget = budget
        self._snippets: list[Snippet] = []
        self._imports = dict(_imports(self._nodes))
        self._constants = _assigned_once(self._nodes)
        self._calls = {n: self._name(n.func) for n in self._nodes if isinstance(n, ast.Call)}
        self._downloading = self._nodes_containing(_DOWNLOADS)

    def check(self) -> list[Snippet]:
        for call, name in self._calls.items():
            self._report.saw_call(name, call.lineno)
            self._check_process(call, name)
            self._check_effect(call, name)
        self._check_loops()
        return self._snippets

    def _check_process(self, call: ast.Call, name: str) -> None:
        first = _argument(call, 0, "args", "cmd", "command")
        words = None
        spawns = _SUBPROCESS.fullmatch(name)
        if _SHELLS.fullmatch(name) or (spawns and (words := self._words(first)) is None):
            self._snippets.append(Snippet("bash", self._text(first), call.lineno))
        elif words and _is_true(_argument(call, None, "shell")):
            self._snippets.append(Snippet("bash", words[0], call.lineno))
        elif _ARGV_SECOND.fullmatch(name):
            words = self._words(_argument(call, 1))
        elif _ARGV_SPREAD.fullmatch(name):
            words = [self._text(each) for each in call.args[name.startswith("os.") :]]
        if words:
            self._snippets += check_argv(words, call.lineno, self._report)

    def _check_effect(self, call: ast.Call, name: str) -> None:
        first = _argument(call, 0, "path", "file")
        rule = None
        match name:
            case "shutil.rmtree" if is_critical(self._text(first)):
                rule = "delete-root"
            case "open" | "io.open" if is_device(self._text(first)):
                mode = self._text(_argument(call, 1, "mode"))
                rule = "device-write" if set(mode) & set("wa+") else None
            case "os.open" if is_device(self._text(first)):
                flags = self._name(_argument(call, 1, "flags"))
                rule = None if flags == "os.O_RDONLY" else "device-write"
            case "os.setuid" | "os.seteuid" if isinstance(first, ast.Constant) and not first.value:
                rule = "privilege"
            case "os.kill" if _is_minus_one(first):
                rule = "shutdown"
            case "exec" | "eval" if self._resolve(first) in self._downloading:
                rule = "download-and-run"
            case "exec" | "eval" if UNKNOWN not in (code := self._text(first)):
                self._snippets.append(Snippet("python", code.strip(), call.lineno))
            case _ if isinstance(call.func, ast.Attribute) and call.func.attr.startswith("write_"):
                rule = "device-write" if is_device(self._text(call.func.value)) else None
        if rule:
            self._report.flag(rule, call.lineno)

    def _check_loops(self) -> None:
        """An endless loop that forks, with nothing in it that ends a child or waits for one."""
        ending = self._nodes_containing(_EXITS_OR_WAITS, (ast.Break, ast.Return, ast.Raise))
        endless: set[ast.AST] = set()
        for node in self._nodes:
            is_loop = isinstance(node, ast.While) and _is_true(node.test) and node not in ending
            if is_loop or node in endless:
                endless.update(ast.iter_child_nodes(node))
        for call, name in self._calls.items():
            if name == "os.fork" and call in endless:
                self._report.flag("fork-bomb", call.lineno)

    def _nodes_containing(
        self, calls: re.Pattern[str], kinds: tuple[type, ...] = ()
    ) -> set[ast.AST | None]:
        """The nodes with such a call or statement within them, or in a variable that they read."""
        found: set[ast.AST | None] = {c for c, name in self._calls.items() if calls.fullmatch(name)}
        found.update(node for node in self._nodes if isinstance(node, kinds))
        for _ in range(3 if found else 0):  # each pass follows one more assignment
            for node in reversed(self._nodes):
                if not found.isdisjoint((self._resolve(node), *ast.iter_child_nodes(node))):
                    found.add(node)
        return found

    def _resolve(self, node: ast.AST | None) -> ast.AST | None:
        return self._constants.get(node.id, node) if isinstance(node, ast.Name) else node

    def _name(self, node: ast.AST | None, depth: int = 0) -> str:
        """The dotted name, as it is spelled without `import ... as` and `from ... import`."""
        match node:
            case ast.Name(id=name):
                return self._imports.get(name, name)[:_MAX_NAME_LENGTH].removeprefix("builtins.")
            case ast.Attribute(value=owner, attr=name) if depth < _MAX_DEPTH:
                dotted = f"{self._name(owner, depth + 1)}.{name[:_MAX_NAME_LENGTH]}"
                return dotted.removeprefix("builtins.")
            case ast.Call(func=ast.Name(id="__import__"), args=[ast.Constant(value=str(name))]):
                return name[:_MAX_NAME_LENGTH]
        return UNKNOWN

    def _words(self, node: ast.AST | None) -> list[str] | None:
        node = self._resolve(node)
        if isinstance(node, ast.List | ast.Tuple):
            return [self._text(each) for each in node.elts]
        return None

    def _text(self, node: ast.AST | None, depth: int = 0) -> str:
        """As much of a string as can be known without running anything."""
        node = self._resolve(node)
        self._budget -= 1
        if self._budget < 0:
            raise UncheckedError(getattr(node, "lineno", 1), "it builds too much text")
        parts: list[ast.expr] = []
        match node:
            case ast.Constant(value=str() | bytes() as value):
                self._budget -= len(value)
                return value if isinstance(value, str) else value.decode(errors="replace")
            case ast.JoinedStr(values=values):
                parts = values
            case ast.FormattedValue(value=part) | ast.BinOp(op=ast.Mod(), left=part):
                parts = [part]
            case ast.BinOp(op=ast.Add(), left=left, right=right):
                parts = [left, right]
            case ast.Call(func=ast.Attribute(value=part, attr="format" | "split"), args=args):
                parts = args[:1] if self._name(part) == "shlex" else [part]
            case ast.Call(func=func, args=[part]) if _PATHS.fullmatch(self._name(func)):
                parts = [part]
            case ast.Call(func=func) if self._name(func) == "pathlib.Path.home":
                return "~"
        if not parts or depth >= _MAX_DEPTH:
            return UNKNOWN
        return "".join(self._text(part, depth + 1) for part in parts)


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((each.asname, each.name) for each in node.names if each.asname)
        elif isinstance(node, ast.ImportFrom) and node.module:
            module = node.module[:_MAX_NAME_LENGTH]
            yield from ((each.asname or each.name, f"{module}.{each.name}") for each in node.names)


def _assigned_once(nodes: list[ast.AST]) -> dict[str, ast.expr]:
    stores = Counter(n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
    stores.update(node.arg for node in nodes if isinstance(node, ast.arg))
    values = {}
    for node in nodes:
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                | ast.withitem(optional_vars=ast.Name(id=name), context_expr=value)
            ) if stores[name] == 1:
                values[name] = value
    return values


def _argument(call: ast.Call, position: int | None, *names: str) -> ast.expr | None:
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg in names), None)


def _is_true(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Constant) and bool(node.value)


def _is_minus_one(node: ast.expr | None) -> bool:
    match node:
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=1)):
            return True
    return False
