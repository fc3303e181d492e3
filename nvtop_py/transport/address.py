"""Where a server listens, and the token that guards it."""

import ipaddress
import os
import re
import stat
from typing import NamedTuple

from nvtop_py.core.errors import UserError
from nvtop_py.core.files import decoded

STREAM_PORT = 7841
PROMETHEUS_PORT = 9841
TOKEN_VARIABLE = "NVTOP_PY_TOKEN"
MIN_TOKEN_LENGTH = 16
MAX_TOKEN_LENGTH = 512
# A viewer's first line is this and its token. A server that refuses says why.
GREETING = b"nvtop-py "
REFUSAL = b"refused: "
_MAKE_A_TOKEN = "make one with: (umask 077; openssl rand -hex 32 > token)"


class Address(NamedTuple):
    host: str  # or the path of a Unix socket
    port: int | None  # None for a Unix socket

    @property
    def private(self) -> bool:
        """Tells whether only this machine can reach it. A name is not trusted to resolve to loopback."""
        try:
            return (
                self.port is None or self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
            )
        except ValueError:
            return False

    def __str__(self) -> str:
        if self.port is None:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_socket_path(text: str) -> bool:
    return not text.startswith("tcp://") and (
        text.startswith("unix:") or "/" in text or text.endswith(".sock")
    )


def parse_address(text: str, default_port: int = STREAM_PORT) -> Address:
    """HOST:PORT, [IPv6]:PORT, a host or a port alone, or a path."""
    if is_socket_path(text) and not re.match(r"(?!unix)\w+://", text):
        path = os.path.expanduser(re.sub(r"^unix:(//)?", "", text))
        if not 0 < len(os.fsencode(path)) < 108:
            raise UserError(f"'{path}' cannot be a Unix socket, whose path has 1 to 107 bytes", 2)
        return Address(path, None)
    bare = text.removeprefix("tcp://")
    bare = (
        f":{bare}" if bare.isdecimal() else f"[{bare}]" if bare.count(":") > 1 and "[" not in bare else bare
    )
    parts = re.fullmatch(
        r"(?:\[([\w:.%]+)\]|((?:[\w-]{1,63}\.?)?(?:(?<=\.)[\w-]{1,63}\.?)*))(?::([0-9]{1,5}))?",
        bare,
        re.ASCII,
    )
    if not parts or not bare or int(parts[3] or 0) > 65535:
        raise UserError(f"'{text}' is no address; write HOST:PORT, or the path of a Unix socket", 2)
    return Address(parts[1] or parts[2] or "127.0.0.1", int(parts[3] or default_port))


def read_token(path: str | None) -> bytes | None:
    """From a file or the environment, never from the command line, which every user can read."""
    source, data = f"${TOKEN_VARIABLE}", os.fsencode(os.environ.get(TOKEN_VARIABLE, ""))
    if path is None and not data:
        return None
    if path is not None:
        try:
            with open(os.path.expanduser(path), "rb") as file:
                source, data, mode = path, file.read(8 * MAX_TOKEN_LENGTH), os.fstat(file.fileno()).st_mode
        except OSError as error:
            raise UserError(f"cannot read the token file {path}: {error.strerror}", 2) from None
        if stat.S_ISREG(mode) and mode & stat.S_IROTH:
            raise UserError(f"every user can read the token in {path}; run 'chmod o-r {path}'", 2)
    token = decoded(data).strip()
    if not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},{MAX_TOKEN_LENGTH}}}", token):
        rule = f"one word of {MIN_TOKEN_LENGTH} to {MAX_TOKEN_LENGTH} ASCII characters"
        raise UserError(f"the token in {source} must be {rule}; {_MAKE_A_TOKEN}", 2)
    return token.encode()
