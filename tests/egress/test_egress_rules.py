"""The decision and the parsers, as pure functions. No address here is ever connected to."""

import base64
import gzip
import json
import zlib
from ipaddress import ip_address
from urllib.parse import quote

import h11
import pytest
from support_network import client_hello

import hutch
from hutch._egress import messages, tls_hello
from hutch._egress.connector import is_own
from hutch._egress.refusals import Denied, Refusal
from hutch._egress.rules import Rules
from hutch._egress.scrub import Inflater, Scrubber, encoded_forms
from hutch._egress.streams import CHUNK_SIZE
from hutch._model.hosts import Target, network_within, normal_host

LISTED = Rules(["API.example.org.", "*.example.com", "db.test:5432", "faß.example", "[::1]:81"])
PUBLIC = ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]
NOT_PUBLIC = [
    *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1", "224.0.0.1"),
    *("169.254.169.254", "168.63.129.16", "100.100.100.200", "192.0.0.192", "255.255.255.255"),
    *("::", "::1", "fe80::1", "fec0::1", "fd00:ec2::254", "ff0e::1", "::ffff:10.0.0.1"),
    *("::10.0.0.1", "64:ff9b::a00:1", "64:ff9b:1::1", "2002:a00:1::", "2001::1", "2001:db8::1"),
]


@pytest.mark.parametrize(
    ("host", "port", "allowed"),
    [
        ("api.example.org", 443, True),
        ("Api.Example.ORG.", 80, True),
        ("api.example.org", 8443, False),
        ("x.api.example.org", 443, False),
        ("api.example.org.evil.test", 443, False),
        ("a.example.com", 443, True),
        ("a.b.example.com", 443, True),
        ("example.com", 443, False),
        ("badexample.com", 443, False),
        ("db.test", 5432, True),
        ("db.test", 443, False),
        ("xn--fa-hia.example", 443, True),
        ("fass.example", 443, False),
        ("0:0::1", 81, True),
        ("localhost", 81, False),
    ],
)
def test_a_list_allows_its_hosts_and_ports(host, port, allowed):
    assert LISTED.allows(Target(normal_host(host), port)) == allowed


@pytest.mark.parametrize(
    "text",
    [
        *("", ".", "a..b", "a.b..", "*.a.b", "a b", "a.b\n", "a\0.b", "a@b", "a/b", "a" * 64),
        *("127.1", "2130706433", "0x7f000001", "0177.0.0.1", "fe80::1%eth0", "a." * 200, "\ud800"),
    ],
    ids=ascii,
)
def test_what_is_not_plainly_a_host_is_none(text):
    assert normal_host(text) is None


@pytest.mark.parametrize("text", PUBLIC + NOT_PUBLIC)
def test_only_public_addresses_are_used(text):
    address, target = ip_address(text), Target("api.example.org", 443)
    assert Rules(True).allows(Target(normal_host(text), 22)) == (text in PUBLIC)
    for rules in (LISTED, Rules(True)):
        other = ip_address("93.184.216.35")
        assert (address in rules.usable(target, [address, other])) == (text in PUBLIC)


def test_a_private_address_must_itself_be_listed_with_the_port():
    address, target = ip_address("10.0.0.5"), Target("db.test", 5432)
    assert Rules(["db.test:5432", "10.0.0.5:5432"]).usable(target, [address]) == [address]
    assert Rules(["db.test:5432"], private_names=True).usable(target, [address]) == [address]
    with pytest.raises(Denied, match=r"db\.test:5432: it leads to a private address"):
        Rules(["db.test:5432", "10.0.0.5"]).usable(target, [address])


def test_any_public_host_leaves_out_this_machine():
    address = ip_address(PUBLIC[0])
    assert is_own(ip_address("127.0.0.1"))
    with pytest.raises(Denied):
        Rules(True).usable(Target("a.test", 22), [address], own=[address])


@pytest.mark.parametrize(
    ("asked", "ceiling", "within"),
    [
        (False, False, True),
        (True, False, False),
        (True, True, True),
        (True, "host", True),
        ("host", True, False),
        (True, ["a.test"], False),
        (["a.test"], False, False),
        (["a.test:22"], True, True),
        (["localhost"], True, False),
        (["10.0.0.1"], True, False),
        (["a.test:443", "*.x.b.test"], ["a.test", "*.b.test"], True),
        (["a.test"], ["a.test:443"], False),
        (["*.a.test"], ["x.a.test", "a.test"], False),
    ],
)
def test_one_network_within_another(asked, ceiling, within):
    assert network_within(*(hutch.Policy(network=n).network for n in (asked, ceiling))) == within


@pytest.mark.parametrize(
    ("url", "host", "outcome"),
    [
        ("http://A.test", "a.test", ("a.test:80", b"/")),
        ("HTTPS://a.test?q", "a.test:443", ("a.test:443", b"/?q")),
        ("http://b.test:x@a.test:81/p", "a.test:81", ("a.test:81", b"/p")),
        ("http://[::1]/", "[::1]", ("[::1]:80", b"/")),
        ("http://a.test/", "b.test", 403),
        ("http://a.test/", "a.test:81", 403),
        ("http://a.test/", "a.test, b.test", 403),
        ("http://a.test#@b.test/", "b.test", 400),
        ("ftp://a.test/", "a.test", 400),
        ("/path", "a.test", 400),
    ],
)
def test_where_a_request_goes(url, host, outcome):
    try:
        origin, path = messages.locate(
            h11.Request(method="GET", target=url, headers=[("Host", host)]), None
        )
    except Refusal as refusal:
        assert refusal.status == outcome
    else:
        assert (str(origin.target), path) == outcome


def test_a_request_goes_on_with_one_framing_and_no_proxy_headers():
    headers = {"Host": "a.test", "Content-Length": "3", "Transfer-Encoding": "chunked", "A": "1"}
    headers |= {"Connection": "host, transfer-encoding, a", "Proxy-Authorization": "x", "B": "2"}
    request = h11.Request(method="POST", target="http://a.test/", headers=list(headers.items()))
    onward = messages.onward_headers(request, messages.locate(request, None)[0], scrubbed=False)
    assert [name for name, _ in onward] == [b"Host", b"Transfer-Encoding", b"B"]


HELLO = client_hello("a.test")


def test_the_server_name_is_read_from_a_real_hello():
    assert tls_hello.server_name(HELLO) == "a.test"
    assert tls_hello.server_name(client_hello(None)) is None


def test_a_hello_with_two_names_is_refused():
    def counted(width, data):
        return len(data).to_bytes(width) + data

    def with_names(*names):
        extensions = (b"\0\0" + counted(2, counted(2, b"\0" + counted(2, n))) for n in names)
        return b"\1" + counted(3, bytes(34 + 4) + counted(2, b"".join(extensions)))

    assert tls_hello.server_name(with_names(b"a.test")) == "a.test"
    with pytest.raises(ValueError, match="not one host name"):
        tls_hello.server_name(with_names(b"a.test", b"b.test"))


def test_a_hello_that_is_cut_short_is_refused():
    for length in range(len(HELLO)):
        with pytest.raises(ValueError):
            tls_hello.server_name(HELLO[:length])


def test_what_is_held_back_says_nothing_of_the_secret():
    right, wrong = (Scrubber({b"sesame": b"?"}).feed(b"a guess: " + t) for t in (b"ses", b"xyz"))
    assert right == wrong
    assert Scrubber({b"sesame": b"?"}).feed(b"data: 1\n\n") == b"data: 1\n\n"


@pytest.mark.parametrize(
    "spell",
    [
        json.dumps,
        quote,
        str.upper,
        *(lambda v, n=n: base64.b64encode(f"{'u' * n}{v}!".encode()).decode() for n in range(3)),
    ],
)
def test_common_encodings_are_scrubbed(spell):
    value = 'k3y/"+&~~~?long-enough'
    clean = Scrubber(dict.fromkeys(encoded_forms(value), b"*")).whole(spell(value).encode())
    assert b"*" in clean and len(clean) <= 8


@pytest.mark.parametrize(
    "echo",
    [
        r"k3y\/a+b'c==",  # PHP's JSON
        r"k3y/a+b\u0027c\u003d\u003d",  # Gson
        r"k3y/a\u002Bb\u0027c==",  # .NET's JSON
        "k3y%2Fa%2Bb'c%3D%3D",  # encodeURIComponent
        "k3y%252Fa%252Bb%2527c%253D%253D",  # a URL within a URL
        "k3y/a&#43;b&#39;c==",  # Go's templates
        "k3y/a+b&#x27;c&#x3D;&#x3D;",  # Handlebars
    ],
)
def test_a_tokens_punctuation_is_known_however_a_library_escapes_them(echo):
    assert Scrubber(dict.fromkeys(encoded_forms("k3y/a+b'c=="), b"*")).whole(echo.encode()) == b"*"


def test_a_compression_bomb_comes_in_bounded_pieces():
    inflater, packed = Inflater(), gzip.compress(bytes(2**23)) + gzip.compress(b"tail")
    pieces = [*inflater.feed(packed[:99]), *inflater.feed(packed[99:])]
    inflater.end()
    assert max(map(len, pieces)) <= CHUNK_SIZE
    assert b"".join(pieces) == bytes(2**23) + b"tail"
    list(inflater.feed(packed[:99]))
    with pytest.raises(zlib.error):
        inflater.end()
