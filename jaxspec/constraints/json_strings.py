"""Regular expressions for the inside of a JSON string: its characters, its formats and a `pattern`."""

import re

_UNESCAPED = r'[^"\\\x00-\x1f]'
CHARACTER = rf'(?:{_UNESCAPED}|\\["\\/bfnrt])'

_YEAR = "[12][0-9]{3}"
_LEAP_YEAR = "(?:[12][0-9](?:0[48]|[2468][048]|[13579][26])|(?:1[26]|2[048])00)"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,6}})?(?:Z|[+-]{_MINUTE})"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HOST = r"(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,}"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "uuid4": "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "email": rf"[A-Za-z0-9_+-]+(?:\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "uri": f"https?://{_HOST}(?:/(?:[A-Za-z0-9._~/?=&+-]|%[0-9A-F]{{2}})*)?",
}

_SINGLE = r"\\p\{[^}]*\} | \\x[0-9A-Fa-f]{2} | \\u[0-9A-Fa-f]{4} | \\[dDwWsStnr\W_]"
_PARTS = re.compile(
    rf"""(?P<syntax> \(\?: | \((?!\?) | [)|*+?] | \{{\d+(?:,\d*)?\}} )
      | (?P<anchor> [$^] )
      | \[ (?P<negated> \^?+ ) (?P<set> (?:{_SINGLE}|[^\]\\])+ ) \]
      | (?P<single> {_SINGLE} | [^\\(\[] )
      | (?P<other> .{{1,3}} )""",
    re.VERBOSE | re.DOTALL,
)
_CLASSES = {
    r"\d": "0-9",
    r"\D": r"\D",
    r"\w": "0-9A-Za-z_",
    r"\W": r"[\x20-\x7e&&\W]",
    r"\s": r"\x20",
    r"\S": r"[^\s\x{feff}]",
}
"""Validators differ on these classes beyond ASCII, so each has only the characters on which they agree."""


def _character(text: str) -> str:
    """Rust gives a meaning to more punctuation, so that goes by its code."""
    return text if len(text) > 2 or text[-1].isalnum() else rf"\x{{{ord(text[-1]):x}}}"


def _set(text: str, negated: bool) -> str:
    members, parts = re.findall(f"{_SINGLE} | .", text, re.VERBOSE | re.DOTALL), []
    while members:
        if (first := members.pop(0)) in _CLASSES:
            parts.append(f"[^{_CLASSES[first.swapcase()]}]" if negated else _CLASSES[first])
        elif len(members) > 1 and members[0] == "-" and members[1] not in _CLASSES:
            parts.append(f"{_character(first)}{members.pop(0)}{_character(members.pop(0))}")
        else:
            parts.append(_character(first))
    return f"[[{'^' * negated}{''.join(parts)}]&&{_UNESCAPED}]"


def inside_a_string(pattern: str) -> str:
    """Narrow a schema's `pattern` to the characters that JSON writes without an escape.

    Raises `ValueError` with the part of the pattern that is not supported.
    """
    parts, depth, matches = [], 0, list(_PARTS.finditer(pattern))
    for index, match in enumerate(matches):
        kind, text = match.lastgroup, match[0]
        if kind == "syntax":
            depth += text.startswith("(") - (text == ")")
            parts.append(text)
        elif kind == "anchor":  # which adds nothing at the edge of a whole match
            neighbour = index + (1 if text == "$" else -1)
            if depth or (0 <= neighbour < len(matches) and matches[neighbour][0] != "|"):
                raise ValueError(f"{text} inside it")
        elif text == ".":
            parts.append(_set(r"\u2028\u2029", negated=True))
        elif text in ('"', r"\"", r"\\", r"\n", r"\r", r"\t"):
            raise ValueError(f"{text}, a character that JSON escapes")
        elif kind in ("set", "single"):
            parts.append(_set(match[kind], bool(match["negated"])))
        if kind == "other" or depth < 0:
            raise ValueError(text)
    if depth:
        raise ValueError("an unclosed group")
    is_prefix = [match[0] for match in matches if match.lastgroup == "anchor"] == ["^"]
    return f"(?:{''.join(parts)})" + f"{CHARACTER}*" * is_prefix
