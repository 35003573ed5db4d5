"""The routes, the guard and the ceiling, as any HTTP client meets them."""

import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support_serve import TOKEN, is_running, new_sleep, serving, wait_until

import hutch
from hutch._server.api import schemas

CEILING = ("--memory", "128m", "--timeout", "20", "--env", "ROLE=grader", "--max-body", "1m")


@pytest.fixture(scope="module")
def server(native):
    flags = "--secret", "KEY@localhost:9", "--network", "localhost:9", "--preload", "json"
    with serving(*CEILING, *flags, token=TOKEN, env={"KEY": "the-operators"}) as server:
        yield server


@pytest.fixture
def box(server):
    made = server.http.post("/v1/sandboxes", json={"files": {"a.txt": "one"}})
    assert made.status_code == 201, made.text
    yield f"/v1/sandboxes/{made.json()['id']}"
    server.http.delete(f"/v1/sandboxes/{made.json()['id']}")


def problem(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


def test_a_run_takes_input_and_gives_back_files(server):
    code = (
        "import os, sys\nprint(input(), sys.argv[1], os.environ['ROLE'], os.environ['OWN'])\n"
        "open('out.bin', 'wb').write(open('in.bin', 'rb').read() + open('t', 'rb').read())"
    )
    files = {"in.bin": {"base64": "AP8="}, "t": "/etc/passwd"}
    body = {"code": code, "stdin": "é", "args": ["-v"], "env": {"OWN": "1"}, "files": files}
    result = server.http.post("/v1/run", json=body | {"collect": ["*.bin"]}).json()
    assert result["stdout"] == "é -v grader 1\n"
    assert base64.b64decode(result["files"]["out.bin"]) == b"\0\xff/etc/passwd"
    assert result.keys() == schemas.Result.model_fields.keys()


def test_a_default_above_the_ceiling_is_lowered(server):
    result = server.http.post("/v1/run", json={"code": "b'x' * (200 << 20)"}).json()
    assert result["status"] == "memory_limit"
    assert server.metric('hutch_commands_total{status="memory_limit"}') >= 1


def test_half_a_surrogate_pair_is_the_codes_problem(server):
    body = json.dumps({"code": "print('\ud800')", "stdin": "\ud800"})
    answer = server.http.post("/v1/run", content=body, headers={"Content-Type": "application/json"})
    assert answer.json()["status"] == "error"


def test_judging_gives_each_case_its_verdict(server):
    cases = [{"call": "f", "expected": None}, {"test": "assert f()"}, {"test": "1 / 0"}]
    judged = server.http.post("/v1/judge", json={"code": "def f(): pass", "cases": cases}).json()
    verdicts = [case["verdict"] for case in judged["cases"]]
    assert verdicts == ["accepted", "wrong_answer", "runtime_error"]
    assert judged.keys() == schemas.Judgement.model_fields.keys()
    assert judged["cases"][0].keys() == schemas.JudgedCase.model_fields.keys()


BEYOND = [
    ({"memory": "129m"}, "--memory"),
    ({"timeout": "unlimited"}, "--timeout"),
    ({"processes": 101}, "--processes"),
    ({"disk": "1g"}, "--disk"),
    ({"cpus": 2}, "--cpus"),
    ({"max_output": "2m"}, "--max-output"),
    ({"network": True}, "--network"),
    ({"network": "host"}, "--network"),
    ({"network": ["localhost:10"]}, "--network"),
    ({"env": {"ROLE": "admin"}}, "'ROLE'"),
    ({"security": {"user": "root"}}, "security="),
    ({"backend": "host"}, "backend="),
    ({"image": "debian"}, "image="),
    ({"preload": ["json", "this"]}, "'this'"),
    ({"packages": ["six"]}, "'six'"),
    ({"secrets": {}}, "secrets="),
    ({"memroy": "1m"}, "did you mean 'memory'"),
    *(
        ({name: "/nowhere"}, f"{name}= is for the server's operator")
        for name in (
            "read",
            "write",
            "hide",
            "project",
            "python",
            "policy",
            "workspace",
            "snapshot",
        )
    ),
]


@pytest.mark.parametrize(("asked", "cause"), BEYOND, ids=str)
def test_nothing_beyond_the_ceiling_is_given(server, asked, cause):
    for route, body in (
        ("run", {"code": ""}),
        ("judge", {"code": "", "cases": [{"test": "pass"}]}),
        ("sandboxes", {}),
    ):
        assert cause in problem(server.http.post(f"/v1/{route}", json=body | asked), 422)


def test_less_than_the_ceiling_is_given(server):
    asked = {"memory": "64m", "network": ["localhost:9"], "backend": "native", "preload": ["json"]}
    made = server.http.post("/v1/sandboxes", json=asked).json()
    server.http.delete(f"/v1/sandboxes/{made['id']}")
    assert made["policy"]["memory"] == 64 << 20 and made["policy"]["network"] == ["localhost:9"]
    assert made["policy"]["timeout"] == 20


def test_the_network_is_closed_unless_it_is_asked_for(server, box):
    assert server.http.get(box).json()["policy"]["network"] is False


def test_the_code_sees_neither_the_token_nor_the_operators_secret(server):
    body = {"code": "env", "language": "bash", "network": ["localhost:9"]}
    seen = server.http.post("/v1/run", json=body).json()["stdout"]
    assert "\nKEY=" in f"\n{seen}" and "the-operators" not in seen and TOKEN not in seen


def test_a_stronger_isolation_than_the_servers_is_refused(server):
    assert "isolation='vm'" in problem(
        server.http.post("/v1/run", json={"code": "", "isolation": "vm"}), 422
    )


@pytest.mark.parametrize(
    "asked", [{"timeout": 21}, {"max_output": "unlimited"}, {"env": {"ROLE": ""}}, {"memory": "1g"}]
)
def test_one_command_cannot_raise_a_limit(server, box, asked):
    problem(server.http.post(f"{box}/exec", json={"command": "true"} | asked), 422)


@pytest.mark.needs("cc")
@pytest.mark.parametrize("stream", [False, True])
def test_compilers_take_turns_since_each_has_memory_of_its_own(server, box, stream):
    linker = "#!/bin/sh\nmkdir busy && sleep 0.3 && rmdir busy && echo alone >&2; exit 1"
    server.http.post(f"{box}/exec", json={"command": "cat > ld; chmod +x ld", "stdin": linker})
    body = {"code": "", "language": "c", "env": {"COMPILER_PATH": "/workspace"}, "stream": stream}
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda _: server.http.post(f"{box}/exec", json=body).text, range(2))
        assert ["alone" in answer for answer in answers] == [True, True]


def test_files_go_in_and_out_of_a_sandbox(server, box):
    content = bytes(range(256)) * 12_000  # more than --max-body
    assert server.http.put(f"{box}/files/a b/é.bin", content=content).status_code == 204
    assert server.http.get(f"{box}/files/a b/é.bin").content == content
    assert [each["path"] for each in server.http.get(f"{box}/files/").json()] == ["a b", "a.txt"]
    assert server.http.delete(f"{box}/files/a b").status_code == 204
    problem(server.http.get(f"{box}/files/a b/é.bin"), 404)
    assert "leads out" in problem(server.http.get(f"{box}/files/%2e%2e/etc/passwd"), 422)


@pytest.mark.parametrize("name", ["a.txt%0A", "a%0Ab"])
def test_a_files_name_may_have_a_newline(server, box, name):
    assert server.http.put(f"{box}/files/{name}", content=b"two").status_code == 204
    assert server.http.get(f"{box}/files/{name}").text == "two"
    assert server.http.get(f"{box}/files/a.txt").text == "one"


def test_an_upload_that_is_cut_short_leaves_the_old_file(server, box):
    head = f"PUT {box}/files/a.txt HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as sock:
        sock.sendall(f"{head}Content-Length: 9\r\n\r\ntwo".encode())
    route = 'route="/v1/sandboxes/{id}/files/{path:file}"'
    wait_until(lambda: server.metric(f'hutch_requests_total{{code="499",{route}}}'))
    assert server.http.get(f"{box}/files/a.txt").text == "one"


def test_output_is_streamed_while_the_command_runs(server, box):
    body = {"command": "cat a.txt; until [ -e go ]; do sleep 0.01; done; exit 3", "stream": True}
    with server.http.stream("POST", f"{box}/exec", json=body) as answer:
        lines = map(json.loads, answer.iter_lines())
        assert next(lines) == {"kind": "stdout", "text": "one"}
        server.http.put(f"{box}/files/go")
        (last,) = lines
    assert (last["kind"], last["result"]["exit_code"]) == ("exit", 3)


@pytest.mark.parametrize("how", ["run", "run_code", "exec", "stream"])
def test_a_client_that_hangs_up_stops_its_code(server, box, how):
    sleep = new_sleep()
    path = {"run": "/v1/run", "run_code": "/run_code"}.get(how, f"{box}/exec")
    body = json.dumps({"code": sleep, "language": "bash"})
    if how == "stream":
        body = json.dumps({"command": sleep, "stream": True})
    with socket.create_connection(("127.0.0.1", server.port)) as sock:
        sock.sendall(
            f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: is_running(sleep))
    wait_until(lambda: not is_running(sleep), 8)  # sooner than any timeout


def test_a_sandbox_expires_when_idle_but_not_while_it_works(server):
    made = server.http.post("/v1/sandboxes", json={"id": "brief", "idle_timeout": 2})
    assert made.status_code == 201
    assert "in use" in problem(server.http.post("/v1/sandboxes", json={"id": "brief"}), 422)
    assert server.http.post("/v1/sandboxes/brief/exec", json={"command": "sleep 2.2"}).json()["ok"]
    wait_until(lambda: server.http.get("/v1/sandboxes/brief").status_code == 404)
    assert "--idle-timeout" in problem(
        server.http.post("/v1/sandboxes", json={"idle_timeout": 901}), 422
    )


def test_python_can_join_a_sandbox_made_over_http(server, box):
    joined = hutch.Sandbox.connect(box.rpartition("/")[2], backend=server.remote)
    assert joined.exec("cat a.txt").stdout == "one"


@pytest.mark.parametrize("path", ["/v1/run", "/run_code", "/metrics", "/openapi.json", "/v1/link"])
@pytest.mark.parametrize(
    "offered", ["", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", b"Bearer \xe9"]
)
def test_only_the_token_opens_a_route(server, path, offered):
    answer = server.http.post(path, headers={"Authorization": offered})
    assert "Bearer TOKEN" in problem(answer, 401)


def test_health_needs_no_token_and_other_routes_take_none_from_the_url(server):
    server.http.headers, kept = {}, server.http.headers
    try:
        assert server.http.get("/health").json() == {"status": "ok"}
        problem(server.http.get("/metrics", params={"token": TOKEN}), 401)
    finally:
        server.http.headers = kept


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://page.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}],
)
def test_a_web_page_is_refused_even_with_the_token(server, headers):
    assert "web pages" in problem(
        server.http.post("/v1/run", json={"code": ""}, headers=headers), 403
    )


@pytest.mark.parametrize(
    ("content", "kind", "cause"),
    [
        ('{"code": ', "application/json", "not JSON"),
        ("[]", "application/json", "JSON object"),
        ('{"code": ""}', "text/plain", "Content-Type"),
        ('{"code": 1}', "application/json", "'code'"),
        ('{"code": "", "timeout": true}', "application/json", "'timeout'"),
        ('{"code": "", "timeout": NaN}', "application/json", "timeout=nan"),
        ('{"code": "", "language": "pyhton"}', "application/json", "did you mean 'python'"),
        ('{"code": "", "stdin": {"base64": "!"}}', "application/json", "stdin is not base64"),
        ('{"code": "", "files": {"../a": ""}}', "application/json", "outside the workspace"),
    ],
)
def test_a_bad_body_is_told_why(server, content, kind, cause):
    answer = server.http.post("/v1/run", content=content, headers={"Content-Type": kind})
    assert cause in problem(answer, 422)


def test_a_body_saved_with_a_byte_order_mark_is_read(server):
    content = '\ufeff{\r\n"code": "print(1)"}\r\n'.encode()
    answer = server.http.post(
        "/v1/run", content=content, headers={"Content-Type": "application/json"}
    )
    assert answer.json()["stdout"] == "1\n"


def test_deep_nesting_is_refused(server):
    headers = {"Content-Type": "application/json"}
    problem(server.http.post("/v1/run", content="[" * 500_000, headers=headers), 400)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused(server, chunked):
    body = json.dumps({"code": "#" * 2**20}).encode()
    content = iter([body]) if chunked else body
    assert "--max-body" in problem(server.http.post("/v1/run", content=content), 413)


def test_a_header_without_end_is_cut_off(server):
    with socket.create_connection(("127.0.0.1", server.port)) as sock, pytest.raises(OSError):
        sock.sendall(b"GET /health HTTP/1.1\r\nLong: " + b"x" * 2**26)


def test_openapi_lists_the_routes_that_are_promised(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert {path: set(methods) for path, methods in paths.items()} == {
        "/health": {"get"},
        "/metrics": {"get"},
        "/run_code": {"post"},
        "/v1/run": {"post"},
        "/v1/judge": {"post"},
        "/v1/sandboxes": {"post"},
        "/v1/sandboxes/{id}": {"get", "delete"},
        "/v1/sandboxes/{id}/exec": {"post"},
        "/v1/sandboxes/{id}/files/{path}": {"get", "put", "delete"},
    }
