"""A real guest never ignores a message that it does not know: it fails, and says why."""

import pytest

import hutch
from hutch._client.channel import Channel

pytestmark = pytest.mark.usefixtures("native")


def test_an_unknown_request_costs_the_sandbox(monkeypatch):
    def open_as_unknown(channel, request, *rest, real=Channel.open):
        return real(channel, {"op": "juggle"} if request["op"] == "stat" else request, *rest)

    monkeypatch.setattr(Channel, "open", open_as_unknown)
    box = hutch.Sandbox(backend="native")
    with box, pytest.raises(hutch.SandboxClosedError, match=r"unknown request: .*juggle"):
        box.files.stat(".")


@pytest.mark.parametrize("op", ["command", "unpack"])
def test_an_unknown_notification_costs_the_sandbox(op, monkeypatch, caplog):
    def open_and_notify(channel, request, *rest, real=Channel.open):
        exchange = real(channel, request, *rest)
        if request["op"] == op:
            exchange.notify({"do": "juggle"})
        return exchange

    with hutch.Sandbox(backend="native") as box:
        monkeypatch.setattr(Channel, "open", open_and_notify)
        with pytest.raises(hutch.SandboxClosedError):
            box.exec(["true"])  # which also forks the next command's process
            box.files.write("a", "b")
    assert "unknown notification" in caplog.text
