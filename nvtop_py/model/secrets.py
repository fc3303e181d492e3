"""Masks passwords and tokens. Every command line that leaves a process passes through `without_secrets`."""

import functools
import re
from collections.abc import Sequence

HIDDEN = "***"

# The patterns work on the words joined by NUL, so the same ones serve for the script of a `bash -c`.
_NAME = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]{1,100})(?P<sign>\\?["']? ?[=:] *|[\s\0]+)""", re.ASCII)
_SECRET_ENDING = re.compile(
    r"(token|secret|passw(or)?d|passphrase|auth|authorization|credentials?|cookie|.key|api_?keys|_pwd|_pat"
    r"|(^|_)pass|sshpass)$"
)
_SECRET_VARIABLE = re.compile(r"(?=[A-Z\d_]+$).*(TOKEN|SECRET|PASSWORD|_KEY)_(?!(FILE|PATH|DIR)$)")
# These name a tokenizer's symbols, a data set's columns, or a switch.
_HARMLESS_NAME = re.compile(
    r"(^|_)(max|min|per|eos|bos|pad|unk|mask|sep|cls|stop)_?token$"
    r"|(^|_)(sort|label|input|output|text|image|prompt|metric)_?key$|^no_"
)
# After these, a variable's name and its value are two words.
_SETTER = re.compile(r"(?:^|[\s\0])(?:--?g?env|--?\w*mca|set|setenv)[\s\0]+$")
_SCRIPT_FLAG = re.compile(r"\0-\w*c\0$")
_FLAG = re.compile(r"--?[a-z][a-z\d_.-]*(?:[=\s\0]|$)|-[A-Z](?:[\s\0]|$)")
_SCHEME = re.compile(r"(?i:bearer|basic|token) +|")
_WHOLE_WORD = re.compile(r"[^\0]+")
_UP_TO_QUOTE = re.compile(r"""[^\0'"]+""")
_SHELL_WORD = re.compile(
    r"""(?:\\?"[^"\0]*"?|'[^'\0]*'?|\\[^\0]|[^\s\0;&|])(?:"[^"\0]*"|'[^'\0]*'|\\[^\0]|[^\s\0;&|"'])*"""
)
# Each of these ends in a secret that no name announces. The first group is what stays.
_UNNAMED = re.compile(
    r"(://)[^/\s\0]+(?=@)"
    r"|(\b(?i:bearer)[ \0]+)[\w.~+/=-]+"
    r"|(\b(?:sshpass|login\b[^;&|\n]{0,200}?)[\s\0]-p[\s\0]*)[^\s\0]+"
    r"|(\bcurl\b[^;&|\n]{0,200}?[\s\0](?:-u|--user)[\s\0]*[^:\s\0]{0,100}:)[^\s\0]+"
    r"|((?:\blogin|\bkey|\bsig|Signature)[\s\0=]+)(?=[a-zA-Z%+_-]{0,99}\d)[\w%+=-]{20,}"
    r"|((?<![\w/.-]))(?:hf_[A-Za-z\d]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|(?:AKIA|ASIA)[A-Z\d]{16}"
    r"|(?:sk|nvapi|glpat|xox[abp])-[\w-]{20,}|eyJ[\w-]{10,}\.[\w.-]{20,})",
    re.ASCII,
)


def without_secrets(command: Sequence[str]) -> tuple[str, ...]:
    """Returns the command line with its passwords and tokens masked, also inside a word that is a script."""
    return tuple(_masked("\0".join(command)).split("\0")) if command else ()


@functools.lru_cache(maxsize=1024)  # the ranks of a job share one command line, and each layout repeats it
def _masked(text: str) -> str:
    kept, position = [], 0
    for name in _NAME.finditer(text):
        if name.start() >= position and (secret := _secret_after(name)):
            kept += [text[position : secret.start()], HIDDEN]
            position = secret.end()
    text = "".join([*kept, text[position:]])
    return _UNNAMED.sub(lambda match: match[match.lastindex or 0] + HIDDEN, text)


def _secret_after(match: re.Match[str]) -> re.Match[str] | None:
    """Finds the value that follows a name, if the name says that it is a secret."""
    text, name, sign = match.string, match["name"], match["sign"]
    plain = re.sub(r"[.-]", "_", name.lstrip("-").lower())
    if not (_SECRET_ENDING.search(plain) or _SECRET_VARIABLE.match(name)) or _HARMLESS_NAME.search(plain):
        return None
    before = text[max(match.start() - 20, 0) : match.start()]
    if "=" in sign or ":" in sign:
        if before.endswith("/"):  # a path or an image, as in `-v /run/secret:/secret`
            return None
        starts_word = before.endswith("\0") and not _SCRIPT_FLAG.search(before)
    elif (name.startswith("-") or _SETTER.search(before)) and not _FLAG.match(text, match.end()):
        starts_word = sign.endswith("\0")
    else:
        return None
    scheme = _SCHEME.match(text, match.end())
    start = scheme.end() if scheme else match.end()
    if text.startswith((HIDDEN, f"'{HIDDEN}'"), start):
        return None
    if sign == "=" and before.endswith(("'", '"')) and (quoted := _UP_TO_QUOTE.match(text, start)):
        return quoted
    return (_WHOLE_WORD if starts_word else _SHELL_WORD).match(text, start)
