"""What a collector can be asked, as JSON Lines on its standard input. Answers travel in its stream."""

import msgspec
from msgspec import Struct


class _Request(Struct, frozen=True, omit_defaults=True, kw_only=True):
    # srun gives its input to every task, so there a request names the node that it is meant for.
    slurm_node: str | None = None


class SampleNow(_Request, frozen=True, tag="sample-now"):
    """Send a full sample without waiting for the next tick."""


class TakeStacks(_Request, frozen=True, tag="stacks"):
    """Find out where these processes are."""

    id: int  # comes back with the answer
    pids: tuple[int, ...]
    seconds: float = 1.0  # how long to sample them
    pause: bool = False  # a debugger may pause them for their native stacks
    by_user: bool = False  # the user asked, so root may look into another user's processes


class Attach(_Request, frozen=True, tag="attach"):
    """Load the CUDA probe into a running process."""

    id: int  # comes back with the answer
    pid: int
    start_ticks: int = 0  # 0: whichever process has that pid
    force: bool = False  # go on although the job could hang
    confirmed: bool = False  # without it the collector only checks, and replies with the question to ask


class SendEvery(_Request, frozen=True, tag="send-every"):
    """Send this viewer only one sample in so many. It is the one request that a `serve` takes."""

    nth: int


MAX_NTH = 20
Request = SampleNow | TakeStacks | Attach | SendEvery

_decoder: msgspec.json.Decoder[Request] = msgspec.json.Decoder(Request)


def request_name(kind: type[Request]) -> str:
    """Returns what `Hello.requests` calls it."""
    return str(kind.__struct_config__.tag)


def encode_request(request: Request) -> bytes:
    # The first newline ends whatever is left of an earlier request that was cut short.
    return b"\n" + msgspec.json.encode(request) + b"\n"


def decode_request(line: bytes) -> Request | None:
    """Returns None for anything else, such as a request of a newer version."""
    try:
        return _decoder.decode(line)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        return None
