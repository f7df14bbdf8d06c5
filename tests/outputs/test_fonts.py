import pytest

from mp_polarmask.outputs import fonts

# Includes two homophones, and two private-use characters that have no transliteration.
NAMES = [
    "苹果",
    "香蕉",
    "他",
    "她",
    "りんご",
    "사과",
    "सेब",
    "🍎",
    "🍌",
    "\ue000",
    "\ue001",
    "Äpfel",
]


@pytest.mark.parametrize("has_system_fonts", [True, False])
def test_names_in_any_script_render_differently(monkeypatch, has_system_fonts):
    if not has_system_fonts:
        monkeypatch.setattr(fonts, "_list_system_fonts", list)
    fonts._find_font.cache_clear()
    texts_and_fonts = [fonts.load_font(name, 16) for name in NAMES]
    assert len({bytes(font.getmask(text)) for text, font in texts_and_fonts}) == len(NAMES)
    assert fonts.select_font("Äpfel")[0] == "Äpfel"
    if not has_system_fonts:
        assert fonts.select_font("苹果 90%")[0].startswith("PingGuo")
