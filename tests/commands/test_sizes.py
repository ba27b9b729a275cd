import pytest

from ebbtide._base.sizes import format_size, parse_size
from support import GIB, MIB


@pytest.mark.parametrize(
    "text",
    [
        *("1536M", "1536m", "1536Mi", "1536MB", "1536 MiB", "1572864k"),
        *("1.5G", "1.5GiB", "1.5 gb", " 1.5g\n", "1610612736", "1610612736B", "75%", "75.0 %"),
    ],
)
def test_every_spelling_is_binary(text):
    assert parse_size(text, whole=2 * GIB) == 1536 * MIB


@pytest.mark.parametrize(
    "text",
    ["", "lots", "G", "-1G", "1e9", "nan", "inf", "1,5G", "1.5.G", "1GG", "1iB", "5%G", "²G", "1X"],
)
def test_nonsense_is_refused_with_examples(text):
    with pytest.raises(ValueError, match="is not a size; write it like 1536M"):
        parse_size(text, whole=GIB)


@pytest.mark.parametrize("text", ["0", "0G", "0%", "0.0 MiB", "0.4"])
def test_zero_is_refused(text):
    with pytest.raises(ValueError, match="is zero"):
        parse_size(text, whole=GIB)


def test_an_absurd_size_still_fits_the_engines_integers():
    assert 1 << 50 < parse_size("9" * 400 + "T", whole=GIB) < 1 << 63


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (512, "512 bytes"),
        (64 * 1024, "64 KiB"),
        (64 * MIB - 1, "63 MiB"),
        (1150 * MIB, "1,150 MiB"),
        (12 * GIB + 512 * MIB, "12.5 GiB"),
    ],
)
def test_sizes_are_shown_in_readable_units(size, text):
    assert format_size(size) == text
