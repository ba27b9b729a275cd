"""Parses whole numbers as programs and spreadsheets write them, and refuses ambiguous ones."""

import re
from fractions import Fraction

_WHOLE = re.compile(r"\+?(?P<digits>\d{1,30})(?:[.,]0{1,2}|[.,]0{4,})?", re.ASCII)
_GROUPED = re.compile(
    r"\+?(?P<digits>[1-9]\d{0,2}(?P<mark>[,.'_ \xa0\u202f\u2019])\d{3}(?:(?P=mark)\d{3}){0,8})"
    r"(?P<fraction>(?!(?P=mark))[.,]0+)?",
    re.ASCII,
)
_SCIENTIFIC = re.compile(r"(\d)(?:[.,](\d{1,20}))?e\+?(\d\d?)", re.ASCII | re.IGNORECASE)


def parse_whole_number(text: str, delimiter: str) -> int:
    if match := _WHOLE.fullmatch(text):
        return int(match["digits"])
    if match := _GROUPED.fullmatch(text):
        if _could_be_fraction(match, delimiter):
            raise ValueError("which could be thousands or a fraction")
        return int(match["digits"].replace(match["mark"], ""))
    if match := _SCIENTIFIC.fullmatch(text):
        first, decimals, exponent = match.groups("")
        value = Fraction(f"{first}.{decimals}e{exponent}")
        # R writes a round number as 4.2e+06; a spreadsheet writes 4,194,304 as 4.19E+06.
        if 1 < len(decimals) < int(exponent):
            raise ValueError("which may have been rounded")
        if value.denominator == 1:
            return int(value)
    raise ValueError("which is not a whole number from 0 up")


def _could_be_fraction(grouped: re.Match[str], delimiter: str) -> bool:
    mark = grouped["mark"]
    decimal_marks = "." if delimiter == "," else ".,"
    return mark in decimal_marks and grouped["digits"].count(mark) == 1 and not grouped["fraction"]
