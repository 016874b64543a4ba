"""Sizes, numbers and lists, and the marks that an env file leaves on them."""

import math
import os
import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from typer import BadParameter

from lwt_server.errors import StartError

_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+) *(?P<unit>[a-z]*)", re.ASCII | re.IGNORECASE)
_UNITS = {"": 1, "b": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgtpe", start=1)
    for ending, base in {"": 1000, "b": 1000, "i": 1024, "ib": 1024}.items()
}
# Below this, a number with no unit is more likely to be megabytes or gigabytes than bytes.
_MIN_UNITLESS_BYTES = 100_000
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_CLOSERS = {'"': '"', "'": "'", "`": "`", "[": "]"}
_HOST = r"(?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d+)?"


def trim_variables() -> None:
    """Drop the CR, BOM and spaces that files leave around values. An empty one counts as unset."""
    for name, value in list(os.environ.items()):
        if name.startswith("LWT_") or name == "RAY_ADDRESS":
            if trimmed := value.removeprefix("\ufeff").strip():
                os.environ[name] = trimmed
            else:
                del os.environ[name]


def byte_size(text: str | int) -> int:
    """Of `512MB`, `1.5 GiB` or `2Gi`. A default is given as a number."""
    if isinstance(text, int):
        return text
    found = _SIZE.fullmatch(text.strip())
    if not found or found["unit"].lower() not in _UNITS:
        cause = stray_syntax(text.split()) or ("a comma" if "," in text else None)
        ending = f": it holds {cause}." if cause else "."
        raise BadParameter(f"{text!r} is not a size such as 512MB or 1.5GiB{ending}")
    _check_point(found["number"])
    size = int(Decimal(found["number"]) * _UNITS[found["unit"].lower()])
    if not found["unit"] and 0 < Decimal(found["number"]) < _MIN_UNITLESS_BYTES:
        raise BadParameter(f"{text!r} needs a unit, such as B, MB or GiB.")
    return min(size, sys.maxsize)


def whole_number(text: str | int, minimum: int, maximum: int) -> int:
    """Digits alone, since 1.000 could be one or a thousand."""
    if re.fullmatch(r"\+?[0-9]{1,18}", str(text).strip()) and minimum <= int(text) <= maximum:
        return int(text)
    bounds = f"of {minimum} or more" if maximum == sys.maxsize else f"from {minimum} to {maximum}"
    raise BadParameter(f"{text!r} is not a whole number {bounds}.")


def seconds(text: str | float) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise BadParameter(f"{text!r} is not a number of seconds, such as 30 or 0.5.")
    _check_point(str(text).strip())
    return number


def folder(text: str | Path) -> Path:
    """A slip would make a new folder, and the sessions would seem to be gone."""
    if not _exists(expanded(Path(text))) and (cause := stray_syntax(str(text).split())):
        raise BadParameter(f"{str(text)!r} holds {cause}.")
    return Path(text)


def expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise BadParameter("The ~ at its start names no home folder.") from None


def stray_syntax(words: Sequence[str]) -> str | None:
    """What a shell would have dealt with, and an env file or a manifest has left in a value."""
    for place, word in enumerate(words):
        if word.startswith("#") or word in (";", "//", "--"):
            return "a comment"
        if (closer := _CLOSERS.get(word[:1])) and any(
            rest.rstrip(",").endswith(closer) for rest in (word[1:], *words[place + 1 :])
        ):
            return "brackets" if closer == "]" else "quotes"
        if re.fullmatch(r"\$(\{\w+[^}]*\}|\(\w+\)|[A-Z_][A-Z0-9_]*)", word):
            return "a variable that was not expanded"
    return None


def check_hosts(hosts: Sequence[str]) -> None:
    _check_list("--allow-host (LWT_ALLOW_HOST)", hosts, _HOST, "a host name such as lwt.example")


def check_origins(origins: Sequence[str]) -> None:
    pattern = rf"\*|null|[a-z][a-z0-9+.-]*://{_HOST}/*"
    kind = "* or an origin such as https://app.example, which has no path"
    _check_list("--allow-origin (LWT_ALLOW_ORIGIN)", origins, pattern, kind)


def check_models(models: Sequence[str], data_dir: Path) -> None:
    """A file may have any name, so only those that name none are looked at."""
    places = Path(), data_dir.expanduser() / "models"
    absent = [model for model in models if not any(_exists(place / model) for place in places)]
    _check_list("MODEL (LWT_MODELS)", absent, ".+", "a model's name")


def _check_point(number: str) -> None:
    if _THOUSANDS.fullmatch(number):
        raise BadParameter(
            f"The point in {number} could mark thousands. Write {number.replace('.', '')} for "
            f"that, or else {number}0."
        )


def _check_list(setting: str, words: Sequence[str], pattern: str, kind: str) -> None:
    # An IPv6 address has brackets of its own.
    unknown = [word for word in words if not re.fullmatch(_HOST, word, re.IGNORECASE)]
    if cause := stray_syntax(unknown) or ("a comma" if "," in "".join(words) else None):
        raise StartError(f"{setting} holds {cause}. Give only the values, with spaces between.")
    for word in words:
        if not re.fullmatch(pattern, word, re.ASCII | re.IGNORECASE):
            raise StartError(f"{setting} holds {word!r}, which is not {kind}.")


def _exists(path: Path) -> bool:
    """Unlike `Path`'s methods, it raises nothing for a name too long or of an unknown user."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111
