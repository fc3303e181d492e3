"""This node's name. Job ids contain it, so the collector's sources and the viewer must agree on it."""

import os
import socket


def this_host() -> str:
    """The kernel allows any bytes in it, and JSON only UTF-8, so other bytes are escaped."""
    return os.fsencode(socket.gethostname()).decode(errors="backslashreplace").split(".")[0]
