import asyncio
import os
import random
import struct
import threading
import time
import tracemalloc
from contextlib import closing

import pytest

from tests.files.calls import Files, call, png
from toolwave.dispatcher.builtin.files import Read, read
from toolwave.dispatcher.output.spool import Spool
from toolwave.dispatcher.tool import BatchScope, Image


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        (b"", ""),
        (b"a", "a"),
        (b"a\r\n\tb\n", "a\r\n\tb\n"),
        ("é😀\n".encode("utf-8-sig"), "é😀\n"),
        ("\ufeffé😀\r\n".encode("utf-16-le"), "é😀\r\n"),
        ("\ufeffé😀\r\n".encode("utf-16-be"), "é😀\r\n"),
        (b"caf\xe9\n", "caf\ufffd\n"),
        (b"\x1b[31mred\xff", "\x1b[31mred\ufffd"),
        (b"GIF89a is a format", "GIF89a is a format"),
    ],
)
async def test_text_as_people_save_it(files: Files, stored: bytes, shown: str) -> None:
    files.make({"a": stored})
    assert await files.read("a") == shown


@pytest.mark.parametrize("chunk_bytes", [4, 5, 7, 2**16])
@pytest.mark.parametrize("last", ["end", "end\n"])
async def test_every_window_of_lines(
    files: Files, chunk_bytes: int, last: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(read, "_CHUNK_BYTES", chunk_bytes)
    lines = ["one\n", "\n", "😀😀😀\r\n", "a\x0cb\rc\n", last]
    files.make({"a": "".join(lines)})
    for offset in range(1, 6):
        assert await files.read("a", offset=offset, limit=None) == "".join(lines[offset - 1 :])
        for limit in range(1, 7):
            expected = "".join(lines[offset - 1 :][:limit])
            if offset + limit <= 5:
                expected += f"[More lines follow; continue with offset {offset + limit}.]"
            assert await files.read("a", offset=offset, limit=float(limit)) == expected
    for offset in 6, 7, 10**30:
        assert "past the end: the file has 5 lines" in await files.read("a", offset=offset)


@pytest.mark.parametrize(
    "data", [bytes(1024), random.Random(1).randbytes(1024).replace(b"\0", b"1")]
)
async def test_binary_data_gets_a_notice(files: Files, data: bytes) -> None:
    files.make({"a": data})
    assert "binary data of 1,024 bytes" in await files.read("a")


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("png", png(3, 2) + bytes(100_000)),
        ("gif", b"GIF89a" + struct.pack("<HH", 3, 2) + bytes(30)),
        ("jpeg", b"\xff\xd8\xff\xc0" + struct.pack(">HBHHB", 17, 8, 2, 3, 3) + bytes(30)),
        ("webp", b"RIFF\x16\0\0\0WEBPVP8X\x0a\0\0\0" + bytes(4) + b"\2\0\0\1\0\0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_images_are_known_by_content(files: Files, kind: str, data: bytes) -> None:
    files.make({"a.txt": data})
    outcome = await call(Read(files.workspace), file_path="a.txt")
    assert outcome.images == [Image(f"image/{kind}", data)]
    assert "3x2" in str(outcome.output)


async def test_images_that_a_provider_would_refuse_get_a_notice(files: Files) -> None:
    files.make({"wide": png(8001, 1), "heavy": png(1, 1) + bytes(2**22), "cut": png(1, 1)[:12]})
    for name, notice in ("wide", "too large"), ("heavy", "too large"), ("cut", "damaged"):
        outcome = await call(Read(files.workspace), file_path=name)
        assert outcome.ok
        assert not outcome.images
        assert notice in str(outcome.output)


async def test_a_huge_line_takes_little_memory(files: Files) -> None:
    files.make({"a": b"x" * 30_000_000 + b"\nend"})
    prepared = Read(files.workspace).prepare({"file_path": "a"})
    with closing(Spool()) as spool:
        tracemalloc.start()
        try:
            await prepared.run(spool, BatchScope())
            assert tracemalloc.get_traced_memory()[1] < 4_000_000
        finally:
            tracemalloc.stop()
        assert (len(spool), spool.tail(5)) == (30_000_004, "x\nend")


async def test_a_cancelled_read_stops(files: Files) -> None:
    files.make({"a": "text\n" * 10_000})
    os.truncate(files.root / "a", 2**40)
    prepared = Read(files.workspace).prepare({"file_path": "a"})
    with closing(Spool()) as spool:
        task = asyncio.ensure_future(prepared.run(spool, BatchScope()))
        while not len(spool):
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        written = len(spool)
        await asyncio.sleep(0.05)
        assert len(spool) == written
        assert spool.head(5) == "text\n"


async def test_a_slow_file_system_holds_up_the_event_loop_only_once(
    files: Files, monkeypatch: pytest.MonkeyPatch
) -> None:
    files.make({"small": "a", "large": "a" * 100_000})
    threads, real = [], read._read

    def slowly(*arguments):
        threads.append(threading.current_thread())
        time.sleep(0.01)
        return real(*arguments)

    monkeypatch.setattr(read, "_read", slowly)
    monkeypatch.setattr(read, "_WARY_S", 1000)
    tool = Read(files.workspace)
    for name in "large", "small", "small":
        assert (await call(tool, file_path=name)).output.startswith("a")
    assert [each is threading.current_thread() for each in threads] == [False, True, False]
