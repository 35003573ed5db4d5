"""Each transfer sends the guest a descriptor, and one message holds only so many."""

import asyncio
import resource

import pytest

import hutch

pytestmark = pytest.mark.usefixtures("native")


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 1024, reason="too few files")
def test_hundreds_of_reads_can_begin_at_once():
    async def read_all():
        async with hutch.AsyncSandbox(files={"a": "text"}) as box:
            return await asyncio.gather(*(box.files.read_bytes("a") for _ in range(400)))

    assert asyncio.run(read_all()) == [b"text"] * 400


def test_a_flood_of_patterns_to_collect_is_refused():
    with pytest.raises(hutch.PolicyError, match="up to 1,000 patterns"):
        hutch.run("", collect=map(str, range(100_000)))
