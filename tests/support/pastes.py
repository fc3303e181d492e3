"""Outputs in the shapes that nvidia-smi, IMB, OSU and nsys print, with figures of our own."""

import json
import re

from nvtop_py.cli.main import main

SIZES = [2**power for power in range(21)]


def explained(tmp_path, capsys, *texts, flags=("--json",)):
    """The JSON or text that the command prints, or its one line of refusal."""
    paths = [tmp_path / f"paste{number}.txt" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    status = main(["explain", *map(str, paths), *flags])
    out, err = capsys.readouterr()
    if status:
        assert not out and err.count("\n") == 1
        return err
    return json.loads(out) if "--json" in flags else out


def uuid(gpu):
    return f"GPU-{gpu:08x}-1111-2222-3333-444444444444"


def link_reading(kib, gpus=(0,), links=(0, 1), kind="Data", uuid=uuid):
    """`kib(gpu, link)` is what was sent; twice as much was received."""
    lines = []
    for gpu in gpus:
        lines.append(f"GPU {gpu}: NVIDIA A100-SXM4-80GB (UUID: {uuid(gpu)})")
        for link in links:
            lines.append(f"\t Link {link}: {kind} Tx: {kib(gpu, link)} KiB")
            lines.append(f"\t Link {link}: {kind} Rx: {2 * kib(gpu, link)} KiB")
    return "\n".join(lines) + "\n"


def smooth_us(size):
    return 2 + size / 5000


def imb_table(name, time_us=smooth_us, ranks=2, least_us=None, sizes=(0, *SIZES)):
    rule = "#" + "-" * 50
    lines = [rule, f"# Benchmarking {name} ", f"# #processes = {ranks} ", rule]
    if name == "PingPong":
        lines.append("       #bytes #repetitions      t[usec]   Mbytes/sec")
        lines += [f"{size:13}{500:13}{time_us(size):13.2f}{size / time_us(size):13.2f}" for size in sizes]
    else:
        lines.append("       #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]")
        for size in sizes:
            most, least = time_us(size), (least_us or time_us)(size)
            lines.append(f"{size:13}{500:13}{least:13.2f}{most:13.2f}{(least + most) / 2:13.2f}")
    return "\n".join(lines) + "\n\n"


def osu_table(name, columns, cells):
    rows = (f"{size:<10}" + "".join(f"{cell:>18}" for cell in cells(size)) for size in SIZES)
    return "\n".join(
        [f"# OSU MPI {name} Test v7.3", "# Datatype: MPI_CHAR.", f"# Size   {columns}", *rows, ""]
    )


TRACE_HEADER = [
    "Start (ns)", "Duration (ns)", "CorrId", "GrdX", "GrdY", "GrdZ", "BlkX", "BlkY", "BlkZ", "Reg/Trd",
    "StcSMem (MB)", "DymSMem (MB)", "Bytes (MB)", "Throughput (MB/s)", "SrcMemKd", "DstMemKd", "Device",
    "Ctx", "GreenCtx", "Strm", "Name",
]  # fmt: skip
STENCIL = "void stencil<float, 3>(float *, int)"


def trace_rows(device="NVIDIA A100-SXM4-80GB (0)"):
    def kernel(duration_ns, grid, block, registers, shared_mb, name):
        return [
            5_000_000,
            duration_ns,
            1200,
            *grid,
            *block,
            registers,
            shared_mb,
            "0.000",
            *[""] * 4,
            device,
            1,
            "",
            7,
            name,
        ]

    copy = [1_000_000, 41_000, 1100, *[""] * 9, "1.049", "25575.024", "Pinned", "Device", device, 1, "", 7]
    return [
        [*copy, "[CUDA memcpy Host-to-Device]"],
        kernel(3_000_000, (2, 4, 1), (32, 4, 1), 32, "0.000", "tally"),
        kernel(1_500_000, (1296, 1, 1), (256, 1, 1), 40, "0.049", STENCIL),
        kernel(1_000_000, (2, 4, 1), (32, 4, 1), 32, "0.000", "tally"),
    ]


def trace_table(rows=None, header=TRACE_HEADER):
    cells = [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows or trace_rows()]
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    lines = (header, ["-" * width for width in widths], *cells)
    table = ("  ".join(map(str.rjust, line, widths)) for line in lines)
    return "\n".join([" ** CUDA GPU Trace (cuda_gpu_trace):", "", *table, ""])


def trace_csv(rows=None, separator=","):
    lines = (
        separator.join(f'"{cell}"' if separator in str(cell) else str(cell) for cell in row)
        for row in (TRACE_HEADER, *(rows or trace_rows()))
    )
    return "\n".join(["Processing [report1.sqlite] with [cuda_gpu_trace.py]...", *lines, ""])


def _each_line(form):
    return lambda text: "".join(form.format(line) for line in text.splitlines())


_LOG = "[1700000000.123456] [node1:4242:0]  ucp_worker.c:1783 UCX  INFO  ep_cfg[1]: tag(rc_mlx5/mlx5_0:1)"
_PROSE = "2 nodes gave 3.5 times that on GPU 1: see below."
# What happens to a text on its way through mail, forums, logs and Windows.
MANGLINGS = {
    "quoted": _each_line("> {}\n"),
    "quoted twice": _each_line("> >{}\n"),
    "quoted in HTML": _each_line("&gt; {}\n"),
    "quoted-printable": lambda text: _each_line("{}=20\n")(text.replace("=", "=3D")),
    "collapsed": lambda text: re.sub(r"[ \t]+", " ", text),
    "tabs": lambda text: re.sub(r"  +", "\t", text),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "no hash marks": lambda text: text.replace("#", ""),
    "fenced": lambda text: f"Hello all,\n```text\n{text}```\nAny idea?",
    "double spaced": _each_line("{}\n\n"),
    "prose between": _each_line(f"{{}}\n{_PROSE}\n"),
    "log lines between": _each_line(f"{{}}\n{_LOG}\n"),
    "coloured": _each_line("\x1b[1;32m{}\x1b[0m\x1b[K\n"),
    "colour codes spelled out": _each_line("^[[32m{}^[[0m\n"),
    "srun --label": _each_line(" 0: {}\n"),
    "mpirun --tag-output": _each_line("[1,0]<stdout>:{}\n"),
    "time stamps": _each_line("2025-03-04T05:06:07.1234567Z {}\n"),
    "CRLF": _each_line("{}\r\n"),
    "CR": _each_line("{}\r"),
    "zero bytes": lambda text: text.replace("\n", "\n" + "\0" * 50, 1),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "Latin-1": lambda text: f"Grüße\n{text}".encode("latin-1"),
}
