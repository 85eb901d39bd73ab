"""Tells text, images and other binary data apart."""

import io
import re

lazy import imagesize  # type: ignore[import-untyped]

from toolwave.dispatcher.tool import Image, Outcome

# The strictest provider takes 5 MiB of base64, and refuses the whole request over a larger image.
IMAGE_BYTES = 5 * 2**20 * 3 // 4
_IMAGE_PIXELS = 8000

_IMAGE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)",
    re.DOTALL,
)
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_SAMPLE_CHARS = 8192


def is_binary(text: str) -> bool:
    """Judge data by its start, as decoded with replacement characters."""
    sample = text[:_SAMPLE_CHARS]
    # Text in a legacy encoding has invalid bytes too, but hardly any control characters.
    return "\0" in sample or (
        "\N{REPLACEMENT CHARACTER}" in sample and len(_CONTROL.findall(sample)) > len(sample) / 25
    )


def is_image(head: bytes) -> bool:
    return _IMAGE.match(head) is not None


def binary_outcome(name: str, data: bytes, size: str) -> Outcome:
    """Show `data` as an image, or say why not. It may be cut short anywhere past `IMAGE_BYTES`."""
    if not (match := _IMAGE.match(data)):
        return Outcome(f"[{name} is binary data of {size}, which cannot be shown as text.]")
    media_type = f"image/{match.lastgroup}"
    width, height = imagesize.get(io.BytesIO(data))
    if len(data) > IMAGE_BYTES or max(width, height) > _IMAGE_PIXELS:
        return Outcome(
            f"[{name} is an image of {size}, too large to show; scale it to at most "
            f"{IMAGE_BYTES:,} bytes and {_IMAGE_PIXELS:,} pixels a side.]"
        )
    if min(width, height) <= 0:
        return Outcome(f"[{name} is binary data of {size}: a damaged {media_type} file.]")
    return Outcome(
        f"[{name}: {media_type}, {width}x{height}, {size}]", images=[Image(media_type, data)]
    )
