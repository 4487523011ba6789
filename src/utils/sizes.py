"""Numbers of bytes, as people write them."""

import math
import re

from ..errors import MisconfigurationException


def byte_count(given: float | str, setting: str = "the size") -> int:
    """A number of bytes, from itself or from text such as `"500MB"` or `"80GiB"`."""
    if isinstance(given, str):
        found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?)b|b)?", given.lower())
    else:
        found = None
    if found:
        count = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    else:
        count = given
    if isinstance(count, bool) or not isinstance(count, int | float) or not 1 <= count < math.inf:
        raise MisconfigurationException(f"{setting}={given!r} is not valid. Give bytes, or text such as '500MB'.")
    return int(count)
