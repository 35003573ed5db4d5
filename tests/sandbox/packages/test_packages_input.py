"""Requirements, scripts' metadata and the caller's settings, as people write them."""

import base64
import random
import re

import pytest

import hutch
from hutch._egress.vault import Vault
from hutch._model.hosts import Target
from hutch._sandbox import requirements
from hutch._sandbox.packages import inline, installer, npm_settings, pip_settings
from hutch._sandbox.packages.index import IndexSource, Login
from hutch._sandbox.packages.installer_access import InstallerAccess

SAVED = {
    "plain": lambda text: text.encode(),
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}
CERTIFICATE = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"


@pytest.mark.parametrize(
    ("given", "canonical"),
    [
        (" Typing_Extensions >= 4.1 , <5\r\n", "typing-extensions>=4.1,<5"),
        ("pandas[excel, plot] (==2.*)", "pandas[excel,plot]==2.*"),
        ("a~=1.0; os_name == 'posix'", "a~=1.0; os_name == 'posix'"),
        ("PyPI:zope.interface", "zope-interface"),
        ("npm:@acme/left-pad@>=1 <3", "npm:@acme/left-pad@>=1 <3"),
    ],
)
def test_a_requirement_has_one_spelling(given, canonical):
    assert requirements.parse([given, canonical], None) == (canonical,)


@pytest.mark.parametrize("language", ["python", "node"])
@pytest.mark.parametrize(
    "bad",
    [
        *("", "-r x", "--index-url=x", ".", "../x", "/x", "x.whl", "X.tar.gz", "a b", "a\nb", 3),
        *("git+https://me:hunter2@host.test/x", "a @ file:///x", "owner/repo", "a@owner/repo"),
        *("a@npm:b", "a@..", "a@x.tgz", "a==", "a;", "x" * 501, "\u0430lpha"),
    ],
)
def test_only_names_from_the_index_are_taken(bad, language):
    with pytest.raises(hutch.PolicyError) as refusal:
        hutch.run("1", language, packages=[bad])
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("bad", ["pandas", {"pandas": "2"}, 3, map("p{}".format, range(10**9))])
def test_packages_must_be_a_list_of_bounded_length(bad):
    with pytest.raises(hutch.PolicyError, match=r"must be a list|at most 1000"):
        hutch.Sandbox(packages=bad)


def test_whatever_is_accepted_is_stable_and_can_be_merged():
    pieces = ["a", "B", "1", *"-_.~ ,;@/*[]()", "==", "~=", ">", "npm:", "'"]
    chance, accepted = random.Random(8), 0
    for _ in range(20_000):
        text = "".join(chance.choices(pieces, k=chance.randint(1, 6)))
        try:
            parsed = requirements.parse([text], None)
        except hutch.PolicyError:
            continue
        accepted += 1
        assert requirements.parse(parsed, None) == requirements.merge(parsed, parsed) == parsed
    assert accepted > 300


def test_a_package_that_is_named_again_replaces_only_itself():
    earlier = ("a~=1.0", "a-b", "npm:@s/a@1", "npm:a@1")
    assert requirements.merge(earlier, ["a[x]>2", "npm:@s/a"]) == (
        *("a-b", "a[x]>2", "npm:@s/a", "npm:a@1"),
    )


@pytest.mark.parametrize("saved", ["plain", "bom-crlf"])
def test_inline_dependencies_are_read_however_the_script_is_saved(saved):
    block = (
        '# /// script \n# dependencies = [\n#   "a",\n#\n# ]\n# note = """\n# ///\n# """\n# ///\n'
    )
    assert inline.dependencies(SAVED[saved](f"{block}# a comment\nprint(1)")) == ["a"]
    assert inline.dependencies(SAVED[saved]("# /// other\n# x\n# ///\n")) == []


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("# /// script\n# dependencies = []\nprint(1)", "has no end"),
        ("# /// script\n# dependencies = [\n# ///", "not TOML"),
        ("# /// script\n# dependencies = 'a'\n# ///", "must be a list"),
        ("# /// script\n# ///\n\n" * 2, "more than one"),
    ],
)
def test_a_broken_block_is_explained(script, problem):
    with pytest.raises(hutch.PolicyError, match=problem):
        inline.dependencies(script.encode())


def test_the_public_indexes_are_the_default(home):
    assert InstallerAccess(pip_settings.read(), "listed").hosts() == [
        *("pypi.org:443", "files.pythonhosted.org:443")
    ]
    assert InstallerAccess(npm_settings.read(), "listed").hosts() == ["registry.npmjs.org:443"]


@pytest.mark.parametrize("saved", SAVED)
def test_pip_conf_is_read_and_variables_outrank_it(home, monkeypatch, saved):
    (home / "ca.pem").write_text(f"-----BEGIN PRIVATE KEY-----\n{CERTIFICATE}")
    (home / ".netrc").write_text("machine c.test login me password pw\ndefault login x password y")
    (home / "pip.conf").write_bytes(
        SAVED[saved](
            "[global]\nIndex_URL = https://lost.test\ncert = ~/ca.pem\nfind-links = ~ /absent\n\n"
            "[install]\nindex-url = https://u:p%40ss@A.test/simple\ntrusted-host = b.test\n"
            "extra-index-url =\n  https://b.test:8443/s\n  https://c.test/s\n"
        )
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(home / "pip.conf"))
    index = pip_settings.read()
    assert index.sources == (
        IndexSource("index-url", "https://a.test/simple", Login("u", "p@ss")),
        IndexSource("extra-index-url", "https://b.test:8443/s"),
        IndexSource("extra-index-url", "https://c.test/s", Login("me", "pw")),
        IndexSource("find-links", str(home)),
    )
    assert [index.is_verified(each) for each in index.sources[:2]] == [True, False]
    assert index.authorities() == CERTIFICATE.encode()
    assert "p@ss" not in repr(index)
    monkeypatch.setenv("UV_INDEX_URL", "https://uv.test")
    assert pip_settings.read().sources[0].place == "https://uv.test"
    monkeypatch.setenv("PIP_NO_INDEX", "True")
    assert [each.role for each in pip_settings.read().sources] == ["find-links"]


def test_uv_toml_is_read(home, monkeypatch):
    (home / "uv.toml").write_text(
        '[[index]]\nname = "our-own"\nurl = "https://a.test/s"\ndefault = true\n'
        '[[index]]\nname = "torch"\nurl = "https://b.test/s"\nexplicit = true\n'
    )
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.setenv("UV_CONFIG_FILE", str(home / "uv.toml"))
    monkeypatch.setenv("UV_INDEX_OUR_OWN_PASSWORD", "pw")
    assert pip_settings.read().sources == (
        IndexSource("index-url", "https://a.test/s", Login("", "pw")),
    )


@pytest.mark.parametrize("saved", SAVED)
def test_npmrc_is_read(home, monkeypatch, saved):
    inline_certificate = CERTIFICATE.replace("\n", "\\n")
    (home / ".npmrc").write_bytes(
        SAVED[saved](
            "; ours\nregistry = https://a.test/x/y ; the mirror\n\n@acme:registry=https://b.test/\n"
            "//a.test/:_authToken=other\n//a.test/x/:_authToken=${TOKEN}\n//b.test/:username=u\n"
            f'//b.test/:_password="{base64.b64encode(b"p:w").decode()}"\nca[]="{inline_certificate}"'
        )
    )
    monkeypatch.setenv("TOKEN", "t0ken")
    index = npm_settings.read()
    assert index.sources == (
        IndexSource("registry", "https://a.test/x/y/", Login(None, "t0ken")),
        IndexSource("@acme:registry", "https://b.test/", Login("u", "p:w")),
    )
    assert index.authorities() == CERTIFICATE.encode()
    assert InstallerAccess(index, "listed").why_no_scripts() is None
    monkeypatch.setenv("NPM_CONFIG_STRICT_SSL", "false")
    assert "verified HTTPS" in InstallerAccess(npm_settings.read(), "listed").why_no_scripts()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("index-url = https://u:hunter2@a.test", "pip.conf' is not valid"),
        ("[global]\nindex-url = https://u:hunter2/x@a.test", "percent-encode"),
        ("[global]\nindex-url = ftp://u:hunter2@a.test", "not an http"),
        ("[global]\ncert = /absent.pem", "'/absent.pem' cannot be read"),
    ],
)
def test_a_bad_setting_is_named_without_its_password(home, monkeypatch, content, problem):
    (home / "pip.conf").write_text(content)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(home / "pip.conf"))
    with pytest.raises(hutch.PolicyError, match=re.escape(problem)) as refusal:
        pip_settings.read().authorities()
    assert "hunter2" not in str(refusal.value)


def test_a_bad_host_for_the_indexs_files_is_named_with_its_variable(home, monkeypatch):
    monkeypatch.setenv("HUTCH_INDEX_HOSTS", "https://files.test/")
    with pytest.raises(hutch.PolicyError, match="HUTCH_INDEX_HOSTS entry 'https:"):
        InstallerAccess(pip_settings.read(), "listed").hosts()


@pytest.mark.parametrize("password", ["p%C3%A4ss", "pass%20", "pa%09ss"])
def test_a_login_that_the_proxy_would_alter_allows_no_script(home, monkeypatch, password):
    monkeypatch.setenv("PIP_INDEX_URL", f"https://me:{password}@a.test/simple")
    assert "plain ASCII" in InstallerAccess(pip_settings.read(), "listed").why_no_scripts()


@pytest.mark.parametrize("login", [Login("me", "a-long-token"), Login("a-long-token", "")])
def test_a_token_is_kept_out_of_replies_whichever_half_of_the_login_it_is(login):
    secrets = installer._secrets("INDEX", login, "a.test")
    assert b"a-long-token" in Vault(secrets).redactions_for(Target("a.test", 443))
