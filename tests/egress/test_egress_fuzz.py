"""The proxy, fed damaged input by a client or a server. Its only peers are socket pairs."""

import asyncio
import contextlib
import gzip
import http.client
import io
import itertools
import re
import socket
import ssl
import tracemalloc
import zlib
from ipaddress import ip_address
from types import SimpleNamespace
from unittest import mock

import h11
import pytest
from hypothesis import event, example, given, strategies as st
from support_network import AUTHORITY, client_hello

import hutch
from hutch._egress import connector, tls_hello
from hutch._egress.proxy import Proxy
from hutch._egress.refusals import Unreachable
from hutch._egress.rules import Rules
from hutch._egress.scrub import Scrubber
from hutch._egress.streams import Stream
from hutch._egress.trust import TrustStore
from hutch._egress.upstream import Upstream
from hutch._egress.vault import Vault
from hutch._model.hosts import Target, as_address, network_within, normal_host, parse_pattern

pytestmark = pytest.mark.fuzz

MOST_SECONDS = 30
MOST_MEMORY = 8 * 2**20
VALUE = b"sk-Fuzz/0a+1b2c3"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"

junk = st.binary(max_size=3) | st.sampled_from([b"\r\n", b"\n", b" ", b":", b"@", b"\xff\xff"])
damage = st.lists(st.tuples(st.integers(0, 999), st.integers(0, 2), junk), max_size=2)
cuts = st.lists(st.integers(0, 999), max_size=4)


def damaged(data, edits):
    for at, removed, added in edits:
        at %= len(data) + 1
        data = data[:at] + added + data[at + removed :]
    return data


def cut(data, places):
    ends = sorted({0, len(data), *(at % (len(data) + 1) for at in places)})
    return [data[start:end] for start, end in itertools.pairwise(ends)]


def pair():
    """Each piece that is sent arrives by itself."""
    ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
    for end in ends:
        end.setblocking(False)
    return ends


async def converse(sock, pieces, *, listens_first=False):
    """Say `pieces`, and return all that the other end says."""
    stream, heard = Stream(sock), b""
    with sock, contextlib.suppress(OSError):
        heard += await stream.read() if listens_first else b""
        for piece in pieces:
            await stream.write(piece)
        await stream.finish()
        while piece := await stream.read():
            heard += piece
    return heard


def capped(work):
    tracemalloc.start()
    try:
        outcome = asyncio.run(asyncio.wait_for(work, MOST_SECONDS))
        assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY
    finally:
        tracemalloc.stop()
    return outcome


async def through_proxy(asked, answered, vault):
    """What the client hears, and the name and port of each server with what that hears."""
    names, servers = [], []

    def resolve(host):
        names.append(host)
        return [ip_address("93.184.216.34")]  # any public one: `connect` leaves it alone

    async def connect(_, port, held):
        ours, theirs = pair()
        serving = asyncio.create_task(converse(theirs, answered, listens_first=True))
        servers.append((names[-1], port, serving))
        return Stream(held.enter_context(ours))

    async def at_once(function, *args):
        return function(*args)

    async def emit(*_, **__):
        pass

    rules = Rules(["api.test", "*.wild.test:8443"])
    proxy = Proxy(
        connector.Connector(rules, TrustStore(), connector.SandboxServices(emit, at_once, None)),
        vault,
        None,
    )
    ours, theirs = pair()
    with mock.patch.multiple(connector, _resolve=resolve, _connect=connect):
        _, heard = await asyncio.gather(proxy.serve(ours), converse(theirs, asked))
    assert len(names) == len(servers)
    return heard, [(name, port, await serving) for name, port, serving in servers]


SERVER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
AUTHORITY.issue_cert("api.test").configure_cert(SERVER)


def names_that_openssl_reads(data):
    names, incoming = [], ssl.MemoryBIO()
    SERVER.sni_callback = lambda _, name, __: (
        names.append(name) or ssl.ALERT_DESCRIPTION_NO_RENEGOTIATION
    )
    incoming.write(data)
    with contextlib.suppress(ssl.SSLError):
        SERVER.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return names


def records(message, places=()):
    return b"".join(b"\x16\3\1" + len(each).to_bytes(2) + each for each in cut(message, places))


HELLOS = {host: client_hello(host) for host in ("api.test", "a.wild.test", "evil.test")}
TARGETS = [("api.test", 80), ("api.test", 443), ("API.test.", 443), ("a.wild.test", 8443)]
TARGETS += [("evil.test", 443), ("wild.test", 8443), ("api.test", 8443), ("127.0.0.1", 80)]
FRAMINGS = [
    "\r\n",
    "Content-Length: 2\r\n\r\nhi",
    "Transfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n2\r\nhi\r\n0\r\nHost: evil\r\n\r\n",
    "Upgrade: websocket\r\nConnection: host\r\n\r\n",
]


@st.composite
def openings(draw):
    host, port = draw(st.sampled_from(TARGETS))
    named = draw(st.just(host.lower().rstrip(".")) | st.sampled_from(list(HELLOS)))
    rest = f"HTTP/1.1\r\nHost: {named}\r\n{draw(st.sampled_from(FRAMINGS))}"
    within = f"POST / {rest}".encode()
    if port != 80 and draw(st.integers(0, 4)):
        within = records(HELLOS.get(named, HELLOS["evil.test"]), draw(cuts))
    match draw(st.sampled_from(["HTTP", "CONNECT", "SOCKS5"])):
        case "HTTP":
            return f"POST http://{host}:{port}/ {rest}".encode() * draw(st.integers(1, 2))
        case "CONNECT":
            return f"CONNECT {host}:{port} HTTP/1.1\r\nHost: x\r\n\r\n".encode() + within
    return b"\5\1\0\5\1\0\3" + bytes([len(host)]) + host.encode() + port.to_bytes(2) + within


@given(openings(), damage, cuts)
def test_whatever_a_client_says_only_a_listed_host_hears_it_and_by_its_own_name(
    data, edits, places
):
    _, servers = capped(through_proxy(cut(damaged(data, edits), places), [OK], Vault({})))
    for name, port, heard in servers:
        event(f"port {port} heard {'something' if heard else 'nothing'}")
        assert re.fullmatch(r"api\.test:(80|443)|([\w-]+\.)+wild\.test:8443", f"{name}:{port}")
        if port == 80 and heard:
            (host,) = re.findall(rb"(?i)\r\nhost: ([^:\r]*)", heard.partition(b"\r\n\r\n")[0])
            assert host.lower().removesuffix(b".") == b"api.test"
        elif port != 80:
            assert {normal_host(each or "") for each in names_that_openssl_reads(heard)} <= {name}


PACKINGS = {b"identity": bytes, b"gzip": gzip.compress, b"deflate": zlib.compress}
texts = st.lists(st.sampled_from([VALUE, VALUE.upper(), VALUE[:7], b"\n", b"x" * 50]), max_size=6)


@st.composite
def replies(draw):
    """With the body that it stands for."""
    text, coding = b"".join(draw(texts)), draw(st.sampled_from(list(PACKINGS)))
    body = PACKINGS[coding](text)
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(each), each) for each in cut(body, draw(cuts)))
    framings = [
        b"\r\n" + body,
        b"Content-Length: %d\r\n\r\n%s" % (len(body), body),
        b"Transfer-Encoding: chunked\r\n\r\n%s0\r\nLast: %s\r\n\r\n" % (chunks, VALUE),
    ]
    early = draw(st.sampled_from([b"", b"HTTP/1.1 100 %s\r\nLink: %s\r\n\r\n" % (VALUE, VALUE)]))
    head = b"HTTP/1.1 302 %s\r\nLocation: /?%s\r\nContent-Encoding: %s\r\n" % (VALUE, VALUE, coding)
    return early + head + draw(st.sampled_from(framings)), text


@given(replies(), damage, cuts)
def test_whatever_a_server_says_the_client_never_hears_the_secret(reply, edits, places):
    (data, text), vault = reply, Vault({"KEY": hutch.Secret(VALUE.decode(), "api.test")})
    asked = [b"GET http://api.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n"]
    heard, _ = capped(through_proxy(asked, cut(damaged(data, edits), places), vault))
    event(f"the client heard {heard[9:10]}xx")
    assert VALUE.lower() not in re.sub(rb"\r\n[0-9a-f]+\r\n", b"", heard).lower()
    if not edits:
        response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(heard)))
        response.begin()
        placeholder = vault.placeholders["KEY"].encode()
        assert response.read() == text.replace(VALUE, placeholder).replace(
            VALUE.upper(), placeholder
        )


GRANTS = {"http": b"HTTP/1.1 100 \r\n\r\n" + OK, "socks5": b"\5\2\1\0\5\0\0\3\1a\0\1"}


@given(st.sampled_from(list(GRANTS)), damage, cuts)
def test_whatever_the_callers_proxy_says_a_tunnel_opens_or_fails_plainly(scheme, edits, places):
    async def ask(sock):
        target = Target("api.test", 443)
        with sock, contextlib.suppress(Unreachable, OSError, h11.ProtocolError):
            await Upstream(scheme, target, (b"me", b"pw")).tunnel(Stream(sock), target, target)
            return True
        return False

    async def both():
        ours, theirs = pair()
        said = cut(damaged(GRANTS[scheme], edits), places)
        return await asyncio.gather(ask(ours), converse(theirs, said))

    is_open, _ = capped(both())
    assert is_open or edits


@given(damage)
def test_a_damaged_hello_is_refused_or_read_as_openssl_reads_it(edits):
    message = damaged(HELLOS["api.test"], edits)
    try:
        name = tls_hello.server_name(message)
    except ValueError:
        assert edits
    else:
        assert names_that_openssl_reads(records(message)) in ([], [name])


words = st.text("abAB", min_size=1, max_size=5).map(str.encode)


@given(st.sets(words, min_size=1, max_size=3), st.lists(words | st.just(b"\n")))
@example({b"aab", b"bba"}, [b"aab", b"b", b"a"])
def test_the_scrubber_takes_out_each_byte_of_each_key_wherever_the_chunks_are_cut(keys, chunks):
    text, scrubber = b"".join(chunks), Scrubber(dict.fromkeys(keys, b"*"))
    found = [(at, key) for at in range(len(text)) for key in keys]
    spans = [range(at, at + len(k)) for at, k in found if text.lower().startswith(k.lower(), at)]
    kept = bytes(byte for at, byte in enumerate(text) if not any(at in span for span in spans))
    scrubbed = b"".join([*map(scrubber.feed, chunks), scrubber.end()])
    assert scrubbed == scrubber.whole(text)
    assert scrubbed.replace(b"*", b"") == kept


PARTS = ["a", "B", "test", "ß", "\uff21", "xn--", "0", "1", "0x7f", "127", "ffff", "-", "*", "%"]
PARTS += [".", ".", "\u3002", ":", "::", "[", "]", "@", " ", "\n", "\0", "\u00ad"]
hosts = st.lists(st.sampled_from(PARTS) | st.characters(), max_size=7).map("".join)


@given(hosts)
def test_a_host_has_one_spelling_and_no_name_reads_as_an_address(text):
    if (host := normal_host(text)) is None:
        return
    assert normal_host(host) == host
    if not as_address(host):
        assert re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*", host)
        with pytest.raises(OSError):
            socket.inet_aton(host)


@given(hosts, st.sampled_from(["", "*."]), st.sampled_from(["", ":80", ":0", ":65536"]))
def test_an_entry_is_refused_or_is_written_as_it_is_read(host, wildcard, port):
    with contextlib.suppress(hutch.PolicyError):
        pattern = parse_pattern(wildcard + host + port)
        assert Rules([str(pattern)]).allows(
            Target(pattern.host.replace("*", "a"), pattern.ports[0])
        )
        assert parse_pattern(str(pattern)) == pattern


labels = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=3)
entries = st.tuples(st.booleans(), labels, st.sampled_from([None, 80, 81]))


@given(st.lists(entries, min_size=1, max_size=3), labels, st.sampled_from([80, 81, 443]))
def test_a_list_allows_just_what_one_of_its_entries_says(listed, name, port):
    def says(is_wild, domain, named):
        is_below = len(name) > len(domain) and name[-len(domain) :] == domain
        return (is_below if is_wild else name == domain) and port in (
            [named] if named else [80, 443]
        )

    network = tuple("*." * w + ".".join(d) + (f":{p}" if p else "") for w, d, p in listed)
    target, expected = Target(".".join(name), port), any(says(*entry) for entry in listed)
    assert Rules(network).allows(target) == expected
    assert network_within((str(target),), network) == expected
