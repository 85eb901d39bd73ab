import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.files.calls import Files
from toolwave.dispatcher.builtin.files.replacement import Occurrences
from toolwave.dispatcher.builtin.files.threads import Stop
from toolwave.dispatcher.tool import InvalidCall, ToolFailure


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"red green", "red", r"\1 $&", rb"\1 $& green"),
        (b"\xef\xbb\xbfa\n", "a", "é", "é\n".encode("utf-8-sig")),
        (b"caf\xe9 a \xff\0", "a ", "b ", b"caf\xe9 b \xff\0"),
        (b"a\r\nb\r\nc", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\r\nb\r\n", "a\r\nb", "a\r\nx", b"a\r\nx\r\n"),
        (b"a\r\nb\r\n", "a", "a\r\nx", b"a\r\nx\r\nb\r\n"),
        (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
        (b"a\r\nb\nc\r\n", "b", "b\nx", b"a\r\nb\nx\nc\r\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc\n", "a\nB\nc\n", b"a\r\nB\nc\r\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc\n", "a\nc\n", b"a\r\nc\r\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc\n", "a\nx\nb\nc\n", b"a\r\nx\nb\nc\r\n"),
        *(
            ("\ufeffa\r\nb".encode(codec), "a\nb", "😀\nb", "\ufeff😀\r\nb".encode(codec))
            for codec in ("utf-16-le", "utf-16-be")
        ),
    ],
)
async def test_only_the_meant_bytes_change(
    files: Files, before: bytes, old: str, new: str, after: bytes
) -> None:
    files.make({"a": before})
    assert await files.edit("a", old, new) == "Edited a (1 replacement)."
    assert (files.root / "a").read_bytes() == after


async def test_replace_all_follows_each_place_s_line_end(files: Files) -> None:
    files.make({"a": b"a\r\na\na"})
    assert "3 replacements" in await files.edit("a", "a", "x\ny", replace_all=True)
    assert (files.root / "a").read_bytes() == b"x\r\ny\r\nx\ny\nx\ny"


@pytest.mark.parametrize(
    ("content", "old", "new", "cause"),
    [
        (b"x", "absent", "y", "not in .*read the file again"),
        (b"caf\xe9", "caf\ufffd", "y", "invalid bytes"),
        (b"x x", "x", "y", "2 times.*replace_all"),
        (b"a\nb a\r\nb", "a\nb", "y", "2 times"),
        (b"aaa", "aa", "y", "overlapping"),
        (b"x", "", "y", "empty"),
        (b"x", "x", "x", "the same"),
        (b"\xff\xfex\0y", "x", "y", "damaged UTF-16"),
    ],
)
async def test_a_refused_edit_says_why_and_changes_nothing(
    files: Files, content: bytes, old: str, new: str, cause: str
) -> None:
    files.make({"a": content})
    with pytest.raises((InvalidCall, ToolFailure), match=cause):
        await files.edit("a", old, new)
    assert (files.root / "a").read_bytes() == content


async def test_an_edit_too_large_for_memory_is_refused(files: Files) -> None:
    files.make({"a": "x" * 100_000})
    with pytest.raises(ToolFailure, match="128 MiB"):
        await files.edit("a", "x", "y" * 100_000, replace_all=True)
    os.truncate(files.root / "a", 2**36)
    with pytest.raises(ToolFailure, match="128 MiB"):
        await files.edit("a")


@given(
    text=st.lists(st.sampled_from(["a", "b", "\n", "\r\n"]), max_size=20).map("".join),
    old=st.text("ab\n", min_size=1, max_size=4),
    new=st.text("ax\n", max_size=6),
)
def test_line_ends_never_change_what_is_replaced(text: str, old: str, new: str) -> None:
    plain = text.replace("\r\n", "\n")
    expected = plain.replace(old, new)
    assert Occurrences(text, old).replaced(new, Stop()).replace("\r\n", "\n") == expected
    assert Occurrences(text, old).replaced(old, Stop()) == text
    if "\n" in plain:
        crlf = Occurrences(plain.replace("\n", "\r\n"), old)
        assert crlf.replaced(new, Stop()) == expected.replace("\n", "\r\n")
