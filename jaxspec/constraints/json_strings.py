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
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "email": rf"[A-Za-z0-9_+-]+(?:\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "uri": f"https?://{_HOST}(?:/(?:[A-Za-z0-9._~/?=&+-]|%[0-9A-F]{{2}})*)?",
}

_PARTS = re.compile(
    r"""(?P<syntax> \(\?: | \((?!\?) | [)|*+?] | \{\d+(?:,\d*)?\} )
      | (?P<anchor> [$^] )
      | \[ (?P<set> (?:\\.|[^\]\\])+ ) \]
      | (?P<single> \\p\{[^}]*\} | \\x[0-9A-Fa-f]{2} | \\u[0-9A-Fa-f]{4} | \\[dDwWsStnr\W_] | [^\\(\[] )
      | (?P<other> .{1,3} )""",
    re.VERBOSE | re.DOTALL,
)
_IN_A_SET = {r"\d": "0-9", r"\w": "0-9A-Za-z_", r"\s": r"\x20"}
"""In JSON Schema these classes are ASCII. Their opposites keep Rust's Unicode meaning, which is narrower."""


def _member(match: re.Match[str]) -> str:
    """Rewrite one member of a set. Rust gives a meaning to more punctuation, so that goes by its code."""
    text = match[0]
    return _IN_A_SET.get(text, text) if text[-1].isalnum() else rf"\x{{{ord(text[-1]):x}}}"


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
            parts.append(_UNESCAPED)
        elif kind in ("set", "single"):
            members = re.sub(r"\\.|[\[&~]|^\]$|(?<=-)-", _member, match[kind], flags=re.DOTALL)
            parts.append(f"[[{members}]&&{_UNESCAPED}]")
        if kind == "other" or depth < 0:
            raise ValueError(text)
    if depth:
        raise ValueError("an unclosed group")
    return f"(?:{''.join(parts)})"
