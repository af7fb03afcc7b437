"""The store's passwords and tokens, found in the environment so that they can be kept out of logs and messages."""

from __future__ import annotations

import os
import re
from urllib.parse import quote, unquote

MASK = "***"
SHORT = 6
"""A shorter secret is masked only as a whole word, or it would eat into every other word."""
_VARIABLE = re.compile(
    r"_?MLFLOW_\w*(PASSWORD|PASSPHRASE|TOKEN|SECRET|_KEY)"
    r"|DATABRICKS_(PASSWORD|TOKEN|CLIENT_SECRET)|AWS_(SECRET_ACCESS_KEY|SESSION_TOKEN)|PGPASSWORD|MYSQL_PWD"
)
_URI_VARIABLE = re.compile(r"MLFLOW_\w*_UR[IL]")
_IN_URI = re.compile(
    r"""(?<=://)[^\s/:]*:(\S*)@                                      # user:password@, whatever the password holds
      | (?<=://)([^\s/]+)@                                           # token@
      | [?&;][\w-]*(?:password|pwd|token|secret|key)=([^\s&;'"]+)    # in the query""",
    re.VERBOSE | re.IGNORECASE,
)


def secrets() -> list[str]:
    """Each as a URI, a shell or Python's `repr` would spell it, the longest first."""
    found = {value for name, value in os.environ.items() if _VARIABLE.fullmatch(name)}
    for uri in (value for name, value in os.environ.items() if _URI_VARIABLE.fullmatch(name)):
        found.update(secret for groups in _IN_URI.findall(uri) for secret in groups)
    found.update([unquote(secret) for secret in found])
    spellings = {each for secret in found for each in (secret, repr(secret)[1:-1], quote(os.fsencode(secret), safe=""))}
    return sorted(filter(str.strip, spellings), key=len, reverse=True)


def masked(text: str, hidden: list[str]) -> str:
    for secret in hidden:
        whole_word = rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
        text = text.replace(secret, MASK) if len(secret) >= SHORT else re.sub(whole_word, MASK, text)
    return text


def without_credentials(text: str) -> str:
    """With the user, password and token of every URI left out."""
    return _IN_URI.sub("", text)


def redacted(text: str) -> str:
    return masked(without_credentials(text), secrets())
