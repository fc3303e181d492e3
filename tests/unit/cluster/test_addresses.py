"""The addresses and tokens of `serve`."""

import argparse

import pytest

from nvtop_py.cli.commands import serve
from nvtop_py.core.errors import UserError
from nvtop_py.transport.address import Address, parse_address, read_token
from tests.support.serving import TOKEN


@pytest.mark.parametrize(
    ("text", "address", "private"),
    [
        ("9000", ("127.0.0.1", 9000), True),
        (":9000", ("127.0.0.1", 9000), True),
        ("localhost", ("localhost", 7841), True),
        ("[::1]:9000", ("::1", 9000), True),
        ("tcp://node1.lab:9000", ("node1.lab", 9000), False),
        ("0.0.0.0", ("0.0.0.0", 7841), False),
        ("::", ("::", 7841), False),
        ("127.0.0.1.lab", ("127.0.0.1.lab", 7841), False),
        ("/run/a.sock", ("/run/a.sock", None), True),
        ("unix:a", ("a", None), True),
    ],
)
def test_only_loopback_and_unix_sockets_are_private(text, address, private):
    assert (parse_address(text), parse_address(text).private) == (Address(*address), private)


def test_the_default_address_is_loopback():
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    args = parser.parse_args(["--prometheus"])
    assert parse_address(args.listen).host == parse_address(args.prometheus).host == "127.0.0.1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_reads_alike_however_it_is_saved(tmp_path, encoding):
    (tmp_path / "token").write_bytes(f"{TOKEN} \r\n\r\n".encode(encoding))
    (tmp_path / "token").chmod(0o600)
    assert read_token(str(tmp_path / "token")) == TOKEN.encode()


@pytest.mark.parametrize(
    ("text", "mode", "complaint"), [(TOKEN, 0o644, "chmod"), ("short", 0o600, "16 to"), ("", 0o600, "16 to")]
)
def test_a_token_that_guards_nothing_is_refused(tmp_path, text, mode, complaint):
    (tmp_path / "token").write_text(text)
    (tmp_path / "token").chmod(mode)
    with pytest.raises(UserError, match=complaint):
        read_token(str(tmp_path / "token"))
