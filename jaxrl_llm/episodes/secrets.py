"""Take keys and passwords out of a tool's error, which the policy reads and the logs keep."""

import os
import re
from urllib.parse import quote, quote_plus, unquote_plus

HIDDEN = "***"
_SHORTEST = 4  # characters in a secret
_SECRET_VARIABLE = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL)S?(_|$)|(^|_)(AUTH|DSN|PASS|PAT|WEBHOOK)(_|$)|_PWD$",
    re.IGNORECASE,
)
_NAME = r"(?:(?:api|access|secret|private|subscription)[-_ ]?key|token|secret|password|passwd|pwd)"
_PLACES = (  # in each, the group is the secret
    r"://([^/\s'\"]+)@",
    r"[?&][\w.%-]+=([^&\s'\"<>)]+)",  # any value in a URL, since each service has its own name
    r"(?i)(?:authorization|cookie)['\"]?\s*[:=,]\s*b?['\"]?([^'\"\n]+)",
    r"(?i)\bbearer\s+([\w.~+/=-]+)",
    rf"(?i)(?:{_NAME}['\"]?\s*[:=]\s*|\bkey=)b?('[^']*'|\"[^\"]*\"|[^\s'\"&,;)}}]+)",
    r"(?:\b|(?<=/bot))((?:sk-|hf_|gh[opsu]_|github_pat_|xox.-|AIza|AKIA|eyJ|\d{6,}:)[\w.-]{16,})",
)


def hidden(error: str, known: str = "") -> str:
    """`error` without the values of secret environment variables, and what looks like a secret.

    Text that is also in `known`, which the model wrote itself, does not look like one.
    """

    def hide(found: re.Match[str]) -> str:
        value = found[1].strip("'\"")
        if len(value) < _SHORTEST or unquote_plus(value) in known:
            return found[0]
        return error[found.start() : found.start(1)] + HIDDEN + error[found.end(1) : found.end()]

    values = [x.strip() for name, x in os.environ.items() if _SECRET_VARIABLE.search(name)]
    for value in sorted(values, key=len, reverse=True):
        is_setting = value.lower() in ("true", "false") or (value.isdecimal() and len(value) < 8)
        if len(value) >= _SHORTEST and not is_setting:
            for written in (value, quote(value), quote(value, safe=""), quote_plus(value)):
                error = error.replace(written, HIDDEN)
    for place in _PLACES:
        error = re.sub(place, hide, error)
    return error
