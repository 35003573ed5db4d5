"""Edits to the source that find their place by name, so that they outlast a refactoring.

`where` is a definition, in whichever file: `function`, `Class.method` or `CONSTANT`. If two modules
define it, put the module's base name first: `mounts.create`.

`name` is something that this definition uses: a function that it calls, a variable, a constant, an
attribute, a keyword, a key, or a member such as "--unshare-ipc". If it is used more than once,
`near` is another name, and picks the use that is closest to it in one statement.

A value is a literal, and may be or hold `Code`.
"""

import ast
import builtins
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple


class StaleEdit(Exception):
    """The edit does not fit the source."""


class Code(str):
    """An expression to put in. `OLD` in it stands for what it replaces."""

    def __repr__(self):
        return f"({self})"


class Edit(NamedTuple):
    where: str
    apply: Callable[["_Definition"], None]


def skip(where, name=None, *, near=None):
    """Leave out a call, or with no name the whole function."""
    if name is None:
        return returns(where, None)
    return Edit(where, lambda it: it.put(it.find("call to", _is_call, name, near), None))


def returns(where, value):
    """Have a function do nothing but return this."""
    return Edit(where, lambda it: it.return_only(value))


def replace(where, name, value, *, near=None):
    """Put a value in place of a name, or of a call to it."""
    return Edit(where, lambda it: it.put(it.use(name, near), value))


def redirect(where, name, other, *, near=None):
    """Call another function with the same arguments."""
    return Edit(where, lambda it: it.put(it.find("call to", _is_call, name, near).func, other))


def drop(where, name, *, near=None):
    """Take out the member, argument, operand or else statement that has this name."""
    return Edit(where, lambda it: it.remove(it.use(name, near)))


def assign(where, name, value, *, near=None):
    """Change what a key, a keyword or a variable is set to."""
    return Edit(where, lambda it: it.put(it.assigned(name, near), value))


def define(constant, value):
    return assign(constant, constant.rpartition(".")[2], value)


def add(where, members, *, to=None, near=None):
    """Add a list, a tuple, a dict or a string to a constant, or `to` one use of a name."""
    value = Code(f"OLD {'|' if isinstance(members, dict) else '+'} {members!r}")
    return replace(where, to, value, near=near) if to else define(where, value)


def never(where, name):
    """Make the condition that tests this name false."""
    return Edit(where, lambda it: it.put(it.condition(name), Code("OLD and False")))


def always(where, name):
    return Edit(where, lambda it: it.put(it.condition(name), Code("OLD or True")))


class Source:
    """The modules below a folder, as they were when this was made."""

    def __init__(self, folder):
        self._texts = {path: path.read_text() for path in sorted(folder.rglob("*.py"))}

    def edited(self, edits):
        """The new text of each file that these change. Raises `StaleEdit`."""
        modules = {}
        for where, apply in edits:
            path, name = self._locate(where)
            module = modules.get(path) or modules.setdefault(path, ast.parse(self._texts[path]))
            definition = _Definition(where, _definitions(module)[name], module, self._mentions)
            before = ast.dump(definition.node)
            apply(definition)
            if ast.dump(definition.node) == before:
                raise StaleEdit(f"the edit of {where} changes nothing")
        return {path: ast.unparse(module) for path, module in modules.items()}

    def _locate(self, where):
        last = where.rpartition(".")[2]
        found = [
            (path, name)
            for path, text in self._texts.items()
            if last in text
            for name in _names_defined_in(text)
            if where in (name, f"{path.stem}.{name}")
        ]
        if not found:
            raise StaleEdit(f"no module defines {where}")
        if len(found) > 1:
            choices = " or ".join(f"{path.stem}.{name}" for path, name in found)
            raise StaleEdit(f"{len(found)} modules define {where}; say {choices}")
        return found[0]

    def _mentions(self, word):
        return any(word in text for text in self._texts.values())


@functools.cache
def _names_defined_in(text):
    return list(_definitions(ast.parse(text)))


def _definitions(scope, prefix=""):
    found = {}
    for node in scope.body:
        match node:
            case ast.ClassDef(name=name):
                found |= _definitions(node, f"{name}.")
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                found[prefix + name] = node
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                found[prefix + name] = node
    return found


class _Definition:
    def __init__(self, where, node, module, source_mentions):
        self.node = node
        self._where, self._module, self._source_mentions = where, module, source_mentions
        self._parents = {
            child: parent for parent in ast.walk(node) for child in ast.iter_child_nodes(parent)
        }

    def find(self, kind, matches, name, near=None):
        found = [node for node in ast.walk(self.node) if matches(node, name)]
        sought = f"{kind} {name!r}"
        if near is not None:
            sought += f" near {near!r}"
            distances = {node: size for node in found if (size := self._distance(node, near))}
            found = [node for node in distances if distances[node] == min(distances.values())]
        if len(found) != 1:
            count = "more than one" if found else "no"
            raise StaleEdit(f"{self._where} has {count} {sought}")
        return found[0]

    def use(self, name, near):
        node = self.find("use of", self._is_use, name, near)
        parent = self._parents[node]
        is_called = isinstance(parent, ast.Call) and parent.func is node
        is_key = isinstance(parent, ast.Subscript) and parent.slice is node
        return parent if is_called or is_key else node

    def assigned(self, name, near):
        return self.find("setting of", self._is_assigned, name, near)

    def condition(self, name):
        test = self.find("condition on", self._is_condition, name)
        return test.value if isinstance(test, ast.NamedExpr) else test

    def put(self, node, value):
        if isinstance(self._parents[node], ast.Await):
            node = self._parents[node]
        self._swap(node, self._expression(value, node))

    def return_only(self, value):
        if not isinstance(self.node, ast.FunctionDef | ast.AsyncFunctionDef):
            raise StaleEdit(f"{self._where} is not a function")
        self.node.body = [ast.Return(self._expression(value, None))]

    def remove(self, node):
        if node is self.node:
            raise StaleEdit(f"the edit would drop all of {self._where}")
        match parent := self._parents[node]:
            case _ if isinstance(node, ast.stmt):
                self._swap(node, ast.Pass())
            case ast.BinOp(left=left, right=right):
                self._swap(parent, right if node is left else left)
            case ast.BoolOp(values=members) | ast.Tuple(elts=members) | ast.List(elts=members):
                members.remove(node)
            case ast.Call(args=members) if node in members:
                members.remove(node)
            case ast.Call(keywords=members) if node in members:
                members.remove(node)
            case _:
                self.remove(parent)

    def _is_use(self, node, name):
        return _is_named(node, name) and not isinstance(getattr(node, "ctx", None), ast.Store)

    def _is_assigned(self, node, name):
        match parent := self._parents.get(node):
            case ast.Dict(keys=keys, values=values) if node in values:
                return _is_named(keys[values.index(node)], name)
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                return node is parent.value and _is_named(target, name)
        return isinstance(parent, ast.keyword) and parent.arg == name

    def _is_condition(self, node, name):
        match self._parents.get(node):
            case ast.If(test=test) | ast.IfExp(test=test) | ast.While(test=test):
                return node is test and _has_name(node, name)
            case ast.comprehension(ifs=tests):
                return node in tests and _has_name(node, name)
        return False

    def _distance(self, node, name):
        """The size of the smallest part of the node's statement that has both. 0 if none has."""
        while not _has_name(node, name):
            if isinstance(node, ast.stmt):
                return 0
            node = self._parents[node]
        return len(list(ast.walk(node)))

    def _swap(self, old, new):
        parent = self._parents[old]
        for field, value in ast.iter_fields(parent):
            if value is old:
                setattr(parent, field, new)
            elif isinstance(value, list) and old in value:
                value[value.index(old)] = new

    def _expression(self, value, old):
        tree = ast.parse(repr(value), mode="eval")
        known = {"OLD", *dir(builtins), *_bound_in(tree), *_bound_in(self.node)}
        known |= {*_definitions(self._module), *_bound_at_top_of(self._module)}
        for node in ast.walk(tree):
            match node:
                case ast.Name(id=name) if name not in known:
                    raise StaleEdit(f"{name!r} is not defined in {self._where}")
                case ast.Attribute(value=ast.Name(id=owner)) if owner in sys.stdlib_module_names:
                    pass
                case ast.Attribute(attr=name) if not self._source_mentions(name):
                    raise StaleEdit(f"{name!r} is not defined in {self._where}")
        return _FillIn(old).visit(tree).body


class _FillIn(ast.NodeTransformer):
    def __init__(self, old):
        self._old = old

    def visit_Name(self, node):
        return self._old if node.id == "OLD" else node


def _bound_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                yield name
            case ast.alias(name=name, asname=alias):
                yield alias or name


def _bound_at_top_of(module):
    for node in module.body:
        if isinstance(node, ast.Import | ast.ImportFrom | ast.Assign):
            yield from _bound_in(node)


def _is_named(node, name):
    match node:
        case ast.Name() | ast.Attribute():
            return f".{ast.unparse(node)}".endswith(f".{name}")
        case ast.keyword(arg=value) | ast.Constant(value=value):
            return value == name
    return False


def _is_call(node, name):
    return isinstance(node, ast.Call) and _is_named(node.func, name)


def _has_name(tree, name):
    return any(_is_named(node, name) for node in ast.walk(tree))
