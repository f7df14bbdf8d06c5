"""Selects a font for text in any script.

Matplotlib supplies the default font and reads the others. It is imported on first use.
"""

import re
import zlib
from functools import cache, lru_cache
from pathlib import Path

from anyascii import anyascii
from PIL import ImageFont

_REQUIRED_CHARACTERS = "Aa09%"  # stand for the ASCII text of a caption
_STYLE_PATTERN = re.compile("bold|italic|oblique|light|thin|serif|mono")


def load_font(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """As `select_font`, with the font loaded at `size` pixels."""
    text, path = select_font(text)
    return text, _load_truetype(path, size)


def select_font(text: str) -> tuple[str, Path]:
    """Return the text to draw, on one line, and the path of a font that has all its characters.

    If no installed font does, the text is transliterated to ASCII.
    """
    text = " ".join(text.split())
    if path := _find_font(frozenset(character for character in text if not character.isascii())):
        return text, path
    return re.sub(
        r"[^ -~]+", lambda match: _transliterate_text(match[0]), text
    ), _get_default_font()


def _transliterate_text(text: str) -> str:
    """Append a checksum, which distinguishes names that have the same transliteration."""
    return f"{anyascii(text)}[{zlib.crc32(ascii(text).encode()) & 0xFFFF:04x}]"


@lru_cache(4096)
def _find_font(characters: frozenset[str]) -> Path | None:
    code_points = set(map(ord, characters.union(_REQUIRED_CHARACTERS)))
    if code_points <= _read_code_points(_get_default_font()):
        return _get_default_font()
    return next(
        (path for path in _list_system_fonts() if code_points <= _read_code_points(path)), None
    )


@cache
def _get_default_font() -> Path:
    import matplotlib

    return Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")


@cache
def _list_system_fonts() -> list[Path]:
    """Return the installed fonts, with regular sans-serif styles first."""
    from matplotlib.font_manager import findSystemFonts

    return sorted(
        map(Path, findSystemFonts()),
        key=lambda path: (len(_STYLE_PATTERN.findall(path.name.lower())), path.name),
    )


@cache
def _read_code_points(path: Path) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(str(path))
    except (OSError, RuntimeError):  # Font directories also hold files that FreeType cannot open.
        return frozenset()
    # LastResort maps every code point to a placeholder glyph.
    is_usable = font.scalable and "LastResort" not in path.name
    return frozenset(font.get_charmap() if is_usable else ())


@cache
def _load_truetype(path: Path, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
