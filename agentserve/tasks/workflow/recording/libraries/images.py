"""Pillow's images, as their pixels."""

from __future__ import annotations

from typing import Any

# What Pillow leaves on an image that it has saved or read.
ATTRIBUTES = ("encoderinfo", "encoderconfig", "pyaccess")


def dump_image(image: Any) -> tuple[Any, ...]:
    """The arguments of `load_image`."""
    pixels = image.tobytes()  # first, since it loads the palette too
    palette = image.palette and (image.getpalette(image.palette.mode), image.palette.mode)
    return image.mode, image.size, pixels, palette, image.info


def load_image(mode: str, size: tuple[int, int], pixels: bytes, palette: Any, info: dict[Any, Any]) -> Any:
    from PIL import Image

    image = Image.frombytes(mode, size, pixels)
    if palette:
        image.putpalette(*palette)
    image.info = info
    return image
