"""Numbers as people type them on a command line."""

import argparse
import re


def whole(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,12}|[0-9]{1,3}(?:[,_ ][0-9]{3}){1,3})\s*([km]?)", text.strip().lower())
    if not found:
        raise argparse.ArgumentTypeError(f"expected a whole number such as 1000 or 128k, and got {text!r}")
    return int(re.sub(r"\D", "", found[1])) * {"": 1, "k": 1000, "m": 1000_000}[found[2]]


def count(text: str) -> int:
    if not (number := whole(text)):
        raise argparse.ArgumentTypeError("must be at least 1")
    return number
