from pathlib import Path

import pytest

from toolwave.budget.curve import Sample
from toolwave.budget.samples_csv import MAX_FILE_MIB, read_samples
from toolwave.wire.errors import Reason, ToolwaveError

HEADER = "cached_tokens,new_tokens,prefill_ms\n"
SEMICOLONS = HEADER.replace(",", ";")
PLAIN = HEADER + "0,512,393\n4096,2048,1777.5\n"


def read(tmp_path: Path, content: str | bytes) -> list[Sample]:
    path = tmp_path / "samples.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_samples(path)


SAVED: dict[str, str | bytes] = {
    "plain": PLAIN,
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "blank rows": "\n" + PLAIN.replace("\n", "\n\n,,\n"),
    "title and comments": "My GPU\n# " + HEADER + PLAIN + "# done\n",
    "joined files": PLAIN.replace("4096", HEADER + "4096"),
    "header spelling": PLAIN.replace(HEADER, "Cached Tokens, newTokens ,Prefill (ms)\n"),
    "other columns": (
        'prefill_ms,note,new_tokens,cached_tokens\n393,"café,\ncold",512,0\n1777.5,,2048,4096\n'
    ).encode("cp1252"),
    "decimal commas": "sep=;\n" + SEMICOLONS + "0;512;393\n4096;2048;1777,5\n",
    "german thousands": SEMICOLONS + "0;512;393,000\n4.096;2.048;1.777,5\n",
    "french thousands": SEMICOLONS + "0;512;393\n4\u202f096;2\xa0048;1 777,5\n",
    "english thousands": HEADER + '0,512,393.000\n"4,096","2,048","1,777.5"\n',
    "floats and units": HEADER + "0.0,512.0,393 ms\n4.096e3,2048.0,1777.5ms\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path: Path, name: str) -> None:
    assert read(tmp_path, SAVED[name]) == [Sample(0, 512, 393), Sample(4096, 2048, 1777.5)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN + "-1,5,5", "line 4: cached_tokens is '-1', which is negative; correct it"),
        (PLAIN + ",5,5", "line 4: cached_tokens is empty, and an unknown count is not zero; write"),
        (PLAIN + "#N/A,5,5", "line 4: cached_tokens is '#N/A', and an unknown count is not zero"),
        (PLAIN + "0,5,NaN", "line 4: prefill_ms is 'NaN', so the sample is incomplete; fill it in"),
        (PLAIN + "0,5,inf", "line 4: prefill_ms is 'inf', which is not a number; write"),
        (PLAIN + "0,5,1.5s", "line 4: prefill_ms is '1.5s', which is not a number; write millis"),
        (PLAIN + "0,5,1e999", "which is over the limit of 1,000,000,000; check its unit"),
        (PLAIN + "0,0,5", "line 4: new_tokens is '0', so nothing was measured; remove the row"),
        (PLAIN + "0,1.5,5", "line 4: new_tokens is '1.5', which is not a whole number"),
        (PLAIN + "0,1.234,5", "line 4: new_tokens is '1.234', which could mean 1234 or 1.234"),
        (PLAIN + "0,2.000,5", "line 4: new_tokens is '2.000', which could mean 2000 or 2.000"),
        (HEADER + '0,5,"1,234"', "line 2: prefill_ms is '1,234', which could mean 1234 or 1.234"),
        (SEMICOLONS + "0;5;1,234", "which could mean 1234 or 1.234; write 1234 or 1.2340"),
        (SEMICOLONS + "0;5;1.234\n0;5;7,5", "line 2: prefill_ms is '1.234', which could mean"),
        (PLAIN + "0,5,1,234", "line 4 has 4 values where the header has 3: '0,5,1,234'; give"),
        (PLAIN + "0,5", "line 4 has 2 values where the header has 3"),
        (PLAIN + '0,5,"5\n0,5,5', "line 4 is not valid CSV"),
        ("new_tokens,prefill_ms\n5,5", "line 1 has no column cached_tokens"),
        (PLAIN.replace("_ms", "_s"), "line 1 has no column prefill_ms"),
        (PLAIN.replace("_ms", "_ms,new_tokens"), "line 1 has the column new_tokens twice"),
        (HEADER, "has a header but no samples"),
        ("\n", "is empty"),
        (b"PK\3\4\0\0", "is not UTF-8 text; save it as CSV"),
    ],
)
def test_a_refusal_names_the_cause(tmp_path: Path, content: str | bytes, message: str) -> None:
    with pytest.raises(ToolwaveError) as caught:
        read(tmp_path, content)
    assert caught.value.reason == Reason.INVALID_REQUEST
    assert caught.value.message.startswith(str(tmp_path / "samples.csv"))
    assert message in caught.value.message


def test_a_file_that_is_missing_or_too_large(tmp_path: Path) -> None:
    path = tmp_path / "samples.csv"
    with pytest.raises(ToolwaveError, match=r"cannot read .*samples\.csv: No such file"):
        read_samples(path)
    with path.open("wb") as file:
        file.truncate((MAX_FILE_MIB << 20) + 1)
    with pytest.raises(ToolwaveError, match="over the limit of 32 MiB"):
        read_samples(path)
