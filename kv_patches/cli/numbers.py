"""Numbers as people type them on a command line."""

import argparse
import re
from collections.abc import Callable


def whole(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,12}|[0-9]{1,3}(?:[,_ ][0-9]{3}){1,3})\s*([km]?)", text.strip().lower())
    if not found:
        raise argparse.ArgumentTypeError(f"expected a whole number such as 1000 or 128k, and got {text!r}")
    return int(re.sub(r"\D", "", found[1])) * {"": 1, "k": 1000, "m": 1000_000}[found[2]]


def count(text: str) -> int:
    if not (number := whole(text)):
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def up_to(most: int) -> Callable[[str], int]:
    def bounded(text: str) -> int:
        if (number := count(text)) > most:
            raise argparse.ArgumentTypeError(f"must be at most {most}")
        return number

    return bounded


def counts(text: str) -> list[int]:
    """In "129,257" the comma parts two numbers. In "4,096" it cannot, and in "2,500, 8k" it need not.

    "2,500" and "16,384" are one number each, as the commands print them: nobody means 2 and 500.
    """
    words = re.split(r"\s*;\s*|\s*,\s+|\s+,?", text.strip(" ,;"))

    def is_one(word: str) -> bool:
        if not re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+", word):
            return False
        return len(words) > 1 or (word.count(",") == 1 and (whole(word) < 10_000 or whole(word) % 1024 == 0))

    parted = ([word] if is_one(word) else re.split(r",(?!0[0-9]{2}\b)", word) for word in words)
    return [count(each) for word in parted for each in word]
