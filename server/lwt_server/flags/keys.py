"""API keys, and the owners that they belong to. No message repeats a key, or what may be one."""

import hashlib
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from typer import BadParameter

from lwt_server.errors import StartError
from lwt_server.flags.values import expanded, stray_syntax

KEYLESS_OWNER = ""
KEYLESS_LABEL = "keyless"
"""What an operator calls `KEYLESS_OWNER`."""
NAME_RULE = (
    "up to 64 letters, digits and _ . @ -, beginning with a letter or digit, and neither "
    f"`{KEYLESS_LABEL}` nor 32 hex digits"
)

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
_HASHED_OWNER = re.compile(r"[0-9a-f]{32}")
_KEY = re.compile(r"[!-~]+")
_KEY_RULE = "printable ASCII, with no spaces, and not empty"
# A generated password may hold a comma, but then it holds other punctuation too.
_JOINED_KEYS = re.compile(r"[\w.~+/=-]*[,;][\w.~+/=,;-]*|.*,")
# A generated password may hold any of these marks. Words beside them tell the two apart.
_WORD = r"(?:[A-Z]?[a-z]+|[A-Z]+)"
_COMMENT_MARK = r"(?:#|//|/\*|--|;)"
_STRAY_PHRASES = {
    "a variable that was not expanded": (
        r"\$(?:env:\w+|[a-z]+(?:[A-Z][a-z]+|_[a-z0-9]+)*[0-9]?)|%[A-Z_]+%|\{\{[\w .]+\}\}"
    ),
    "a placeholder or a remark in brackets": r"<[\w .-]+>|\([\w .-]+\)|\{[\w .-]+\}",
    "a name and its key, as in --api-keys-file": (
        rf"\S+ [=:] \S+|{_WORD}(?:(?:[_.@-]{_WORD})*[0-9]?:|=) \S+"
    ),
    "a comment": (
        rf"\S+ (?:[-/*|>!:]+|{_COMMENT_MARK}{_WORD}\W*)"
        rf"|\S+{_COMMENT_MARK}(?:[A-Za-z][a-z]{{2,}})?(?: \S+)*? (?:{_WORD}|[0-9]+)[.,:]?"
    ),
    "the word Bearer": r"Bearer \S+",
}
_LINE_FORM = """Each line is like ann = 'KEY' or "bob.lee" = ['KEY', 'OTHER-KEY']."""
_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Key:
    secret: str = field(repr=False)
    name: str | None = None
    """Its owner's. A plain key has none."""

    @property
    def owner(self) -> str:
        return self.name or self.hashed_owner

    @cached_property
    def hashed_owner(self) -> str:
        """Its owner while it is plain. Stores hold this, so it must stay as it is, and be slow."""
        salt = b"lwt-server owner"
        return hashlib.scrypt(self.secret.encode(), salt=salt, n=2**12, r=8, p=1, dklen=16).hex()


@dataclass(frozen=True)
class KeyFile:
    """Its contents, so that it is read once and replicas on other machines need no copy."""

    keys: tuple[Key, ...]


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and text != KEYLESS_LABEL and not is_hashed_owner(text)


def is_hashed_owner(text: str) -> bool:
    return bool(_HASHED_OWNER.fullmatch(text))


def all_keys(plain: Sequence[str] | None, file: KeyFile | None) -> list[Key]:
    """A key that is in both has its name."""
    keys = [*map(Key, plain or ()), *(file.keys if file else ())]
    return list({key.secret: key for key in keys}.values())


def check_plain_keys(secrets: Sequence[str]) -> None:
    setting = "--api-key (LWT_API_KEYS)"
    if cause := stray_syntax(secrets) or _stray_words(secrets):
        raise StartError(
            f"{setting} holds {cause}. Give only the keys, with spaces between. A key that "
            "really is like that can go in --api-keys-file, and keeps its data."
        )
    if not all(map(_KEY.fullmatch, secrets)):
        raise StartError(f"Each key in {setting} must be {_KEY_RULE}.")


def read_key_file(path: str) -> KeyFile:
    """It is TOML: each owner's name, and a key or a list of keys."""
    keys: dict[str, Key] = {}
    for number, (name, value) in enumerate(_read_toml(path).items(), start=1):
        # Not by name, which is a key if the two were swapped.
        entry = f"Entry {number} of {path}"
        secrets = value if isinstance(value, list) else [value]
        if not all(isinstance(secret, str) for secret in secrets):
            raise BadParameter(f"{entry} is not a name and its keys. {_LINE_FORM}")
        if not is_name(name):
            raise BadParameter(f"{entry} has a bad name. A name is {NAME_RULE}.")
        for secret in secrets:
            if not _KEY.fullmatch(secret):
                raise BadParameter(f"{entry} has a bad key. A key is {_KEY_RULE}.")
            if keys.setdefault(secret, Key(secret, name)).name != name:
                raise BadParameter(f"{entry} repeats a key of another owner.")
    if not keys:
        raise BadParameter(f"{path} holds no key. {_LINE_FORM}")
    if any(key.name in keys for key in keys.values()):
        raise BadParameter(f"{path} has a key that is also a name, and names are not secret.")
    return KeyFile(tuple(keys.values()))


def _stray_words(secrets: Sequence[str]) -> str | None:
    if any(map(_JOINED_KEYS.fullmatch, secrets)):
        return "a comma or a semicolon"
    text = " ".join(secrets)
    for cause, phrase in _STRAY_PHRASES.items():
        if re.search(rf"(?<!\S)(?:{phrase})(?!\S)", text):
            return cause
    return None


def _read_toml(path: str) -> dict[str, Any]:
    try:
        with expanded(Path(path)).open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise BadParameter(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB.")
        return tomllib.loads(text)
    except OSError as error:
        # Without the path, which is a key if this was mistaken for --api-key.
        raise BadParameter(f"The file cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BadParameter(f"{path} is not UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        # Its message can quote the file.
        place = re.findall(r"\(at (line \d+, column \d+)", str(error)) or ["its end"]
        fault = "repeats a name" if str(error).startswith("Cannot overwrite") else "is not TOML"
        raise BadParameter(f"{path} {fault}, at {place[-1]}. {_LINE_FORM}") from None
