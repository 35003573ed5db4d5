"""The public names are a promise, and the reference pages list them all."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import support_surface as surface

import hutch
from hutch._cli import statuses

DOCS = Path(__file__).resolve().parents[1] / "docs"
TWINS = [name for name in hutch.__all__ if f"Async{name}" in hutch.__all__]


def test_the_surface_is_the_one_that_was_promised():
    advice = "if the change is meant, run `python tests/support_surface.py`, and see to the docs"
    assert surface.listing().splitlines() == surface.LIST.read_text().splitlines(), advice


def test_no_other_module_is_public():
    modules = {f"hutch.{path.stem}" for path in surface.PACKAGE.glob("[!_]*")} - {"hutch.py"}
    assert modules == {*surface.MODULES[1:], "hutch.integrations"}
    assert not list(surface.PACKAGE.glob("testing/[!_]*"))


def test_a_type_checker_sees_the_names_that_are_loaded():
    tree = ast.parse((surface.PACKAGE / "__init__.py").read_text())
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    imported = {alias.asname for node in block.body for alias in node.names}
    assert imported == set(dir(hutch)) - {"__version__"}


def annotations_of(name):
    for parameter in surface.parameters(name) or ():
        yield from surface.keywords(parameter).values() or [parameter.annotation]
    if inspect.isroutine(name.value):
        yield inspect.signature(name.value).return_annotation
    elif inspect.isclass(name.value):
        fields = inspect.get_annotations(name.value)
        yield from (kind for field, kind in fields.items() if field[0] != "_")
        for field, member in inspect.getmembers(name.value, lambda m: isinstance(m, property)):
            yield field[0] != "_" and inspect.signature(member.fget).return_annotation


def spelled(annotation):
    return re.sub(r"owner=<[^>]*>", "", repr(annotation))  # which Python 3.14 adds


def test_every_type_that_a_public_name_takes_or_gives_is_public():
    source = "".join(path.read_text() for path in surface.PACKAGE.rglob("*.py"))
    public = {name.path for name in surface.names()}
    public |= {f"{name}Core" for name in public}  # which its facade wraps
    public.add("Cancel")  # anything with `is_set`
    private = set(re.findall(r"^class (\w+)", source, re.M)) - public
    leaks = {
        (name.path, word)
        for name in surface.names()
        for annotation in annotations_of(name)
        for word in re.findall(r"(?<![\w.])(?:hutch\.[\w.]+\.)?(\w+)", spelled(annotation))
        if word in private
    }
    assert not leaks


@pytest.mark.parametrize("name", TWINS)
def test_an_async_class_has_the_calls_of_its_twin(name):
    def calls(cls):
        members = (each for each in surface.names() if each.path.partition(".")[0] == cls)
        return {
            surface.signature(each, spell_out=True).removeprefix(cls)
            for each in members
            if each.module == "hutch"
        }

    assert calls(f"Async{name}") == calls(name)


def sections(page):
    """Each heading with its table's rows, as (the code in the first cell, the whole row)."""
    found = {}
    for part in re.split(r"^#+ ", (DOCS / page).read_text(), flags=re.M)[1:]:
        rows = re.findall(r"^(\| (`.*?) \|(?<!\\\|).*)$", part, re.M)
        found[part.partition("\n")[0]] = part, [(re.findall("`(.+?)`", c), row) for row, c in rows]
    return found


def test_the_api_reference_has_every_name_with_its_signature():
    documented = {}
    for title, (text, rows) in sections("api.md").items():
        module = title.strip("`") if title.startswith("`hutch.") else "hutch"
        opening = text.partition("\n|")[0]
        assert ".md" in opening or not rows, f"{title} links to no page"
        for spans, row in rows:
            documented |= {(module, span): opening + row for span in spans}
    rows, expected, unmentioned = {}, set(), []
    for name in surface.names():
        module = name.module if name.module.count(".") < 2 else "hutch.integrations"
        prefix = "" if module == name.module else f"{name.module.rpartition('.')[2]}."
        owner, _, member = name.path.partition(".")
        if owner.removeprefix("Async") in TWINS and owner.startswith("Async"):
            expected.add((module, owner))
        elif not member or surface.parameters(name) is not None:
            expected.add(key := (module, prefix + surface.signature(name).replace("'", '"')))
            rows[name.module, name.path] = documented.get(key, "")
        elif not re.search(rf"[`(. ]{member}[`,=)]", rows[name.module, owner]):
            unmentioned.append(name.path)
    assert sorted(documented) == sorted(expected)
    assert not unmentioned


def test_the_cli_reference_has_every_flag_status_and_variable():
    page = sections("cli.md")

    def words(title):
        spans = (span for spans, _ in page[title][1] for span in spans)
        return {span.split()[0] for span in spans}

    for command, flags in surface.flags().items():
        title = "Sandbox flags" if command.isupper() else f"`{command}`"
        expected = {word for flag in flags for word in flag.split(", ") if word[0] == "-"}
        assert {word for word in words(title) if re.match(r"--?\w", word)} == expected, command
        assert ("(#sandbox-flags)" in page[title][0]) == ("SANDBOX FLAGS" in flags), command
    assert {title for title in page if title[0] == "`"} < {f"`{c}`" for c in surface.flags()}
    assert words("Exit status") == {str(n) for name, n in vars(statuses).items() if name.isupper()}
    assert words("Environment variables") == set(surface.variables())
