"""Turns an HTTP response into what a model can read."""

import re
from dataclasses import dataclass

import webencodings
lazy import html_to_markdown

from toolwave.dispatcher.builtin.files.base import counted
from toolwave.dispatcher.builtin.files.content import binary_outcome, is_binary, is_image
from toolwave.dispatcher.tool import Outcome

_BODY_MIB = 5
BODY_BYTES = _BODY_MIB * 2**20
"""After decompression. Converting HTML cannot be interrupted, and takes about a second for this."""

_ERROR_CHARS = 2000
_HTML_TYPES = ("text/html", "application/xhtml+xml")
_HTML_START = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
_DECLARED = re.compile(rb"""<(?:meta|\?xml)[^>]*?(?:charset|encoding)=["']?([\w-]+)""", re.I)


@dataclass(frozen=True, slots=True)
class Page:
    url: str
    redirected: bool
    status: int
    reason: str
    media_type: str | None
    charset: str | None
    body: bytes
    cut: bool

    def outcome(self) -> Outcome:
        text = self._text()
        if self.status >= 300:
            step = "try later" if self.status >= 500 or self.status == 429 else "check the URL"
            status = f"HTTP {self.status} {self.reason}".strip()
            start = (text or "")[:_ERROR_CHARS]
            return Outcome(f"{status} from {self.url}; {step}\n\n{start}".rstrip(), ok=False)
        if text is None:
            size = f"over {_BODY_MIB} MiB" if self.cut else counted(len(self.body), "byte")
            return binary_outcome(self.url, self.body, size)
        if self._is_html():
            text = text or "[The page has no text; it may need JavaScript.]"
            # Relative links are of no use without the address that they start from.
            if self.redirected:
                text = f"[Redirected to {self.url}]\n\n{text}"
        if self.cut:
            text += f"\n[Only the first {_BODY_MIB} MiB were fetched.]"
        return Outcome(text)

    def _is_html(self) -> bool:
        if self.media_type is None:
            return _HTML_START.match(self.body) is not None
        return self.media_type in _HTML_TYPES

    def _text(self) -> str | None:
        if self.media_type == "application/pdf" or is_image(self.body):
            return None
        text, _ = webencodings.decode(self.body, self._encoding())
        if is_binary(text):
            return None
        return _markdown(text) if self._is_html() else text

    def _encoding(self) -> webencodings.Encoding:
        if self.charset and self.charset.isascii() and (named := webencodings.lookup(self.charset)):
            return named
        markup = self._is_html() or (self.media_type or "").endswith("xml")
        if markup and (declared := _DECLARED.search(self.body, 0, 2048)):
            named = webencodings.lookup(declared[1].decode())
            # A declaration that could be read as ASCII is not in UTF-16, whatever it says.
            if named and not named.name.startswith("utf-16"):
                return named
        return webencodings.UTF8


def _markdown(html: str) -> str:
    options = html_to_markdown.ConversionOptions(
        compact_tables=True,
        inline_data_media="alt_text_only",
        hidden_content="reachable",
        # Some frameworks put the whole page in a form.
        preprocessing=html_to_markdown.PreprocessingOptions(remove_forms=False),
    )
    try:
        return (html_to_markdown.convert(html, options).content or "").strip()
    except html_to_markdown.ConversionError:
        return html
