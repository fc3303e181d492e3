"""The lines follow the format strings in NCCL's source, from 2.4 to 2.30."""

import pytest

from nvtop_py.model.nccl_log import parse_connection, parse_line


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Channel 00/0 : 0[4] -> 1[5] via P2P/CUMEM/read", (0, 1, 4, 5, "p2p", "P2P/CUMEM/read")),
        ("Channel 01/0 : 1[1] -> 0[0] via P2P/direct pointer", (1, 0, 1, 0, "p2p", "P2P/direct pointer")),
        ("Channel 00 : 2[2] -> 3[3] via SHM/direct/direct", (2, 3, 2, 3, "shm", "SHM/direct/direct")),
        ("Channel 00/0 : 7[7] -> 8[0] [send] via NET/IB/0/GDRDMA", (7, 8, 7, 0, "net", "NET/IB/0/GDRDMA")),
        ("Channel 00/0 : 7[7] -> 8[0] [receive] via NET/Socket/0", (8, 7, 0, 7, "net", "NET/Socket/0")),
        ("Channel 00 : 0[7000] -> 1[f000] via P2P/IPC", (0, 1, None, None, "p2p", "P2P/IPC")),
        (
            "Ring 00 : 0[40] -> 1[50] via direct shared memory",
            (0, 1, None, None, "shm", "direct shared memory"),
        ),
        ("Ring 00 : 3 -> 4 [send] via NET/IB/0", (3, 4, None, None, "net", "NET/IB/0")),
    ],
)
def test_a_connection_is_seen_from_the_process_that_logged_it(text, expected):
    line = parse_line(f"[1,0]<stdout>:gpu-07:4242:4300 [0] NCCL INFO {text}\n")
    assert parse_connection(line) == ("gpu-07", 4242, *expected)


@pytest.mark.parametrize("source", ["misc/shmutils.cc:72", "misc/shmutils.cc:72 (ncclShmOpen)"])
def test_a_warning_is_read_after_its_time_stamp_and_source(source):
    line = parse_line(f"[2026-01-02 03:04:05] n1:10:11 [3] {source} NCCL WARN Error: failed to extend")
    assert line == ("n1", 10, "WARN", "Error: failed to extend")


def test_other_lines_are_no_connections():
    assert parse_line("Using NCCL for the gradients") is None
    assert parse_connection(parse_line("n1:10:11 [0] NCCL INFO Channel 00/02 :    0   1")) is None
