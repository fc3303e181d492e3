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


def link_status(states, name="NVIDIA A100-SXM4-80GB", uuid=uuid):
    """`nvlink -s`. Each GPU has a string with u for a link that is up and n for one that is inactive."""
    lines = []
    for gpu, own in enumerate(states):
        lines.append(f"GPU {gpu}: {name} (UUID: {uuid(gpu)})")
        if "u" not in own:
            lines.append("NVML: Unable to retrieve NVLink information as all links are inActive")
            continue
        lines += [f"\t Link {n}: {'25 GB/s' if s == 'u' else '<inactive>'}" for n, s in enumerate(own)]
    return "\n".join(lines) + "\n"


def link_errors(counts, counters=("Replay Errors", "Recovery Errors", "CRC Errors")):
    """`nvlink -e` for two GPUs with four links. `counts` is by GPU, link and counter."""
    lines = []
    for gpu in range(2):
        lines.append(f"GPU {gpu}: NVIDIA A100-SXM4-80GB (UUID: {uuid(gpu)})")
        for link in range(4):
            lines += [*(f"\t Link {link}: {c}: {counts.get((gpu, link, c), 0)}" for c in counters), ""]
    return "\n".join(lines)


def topology(gpus, nvlinks):
    """`topo -m`. `nvlinks(a, b)` is the number of links between GPU a and a later GPU b."""

    def cell(a, b):
        count = a != b and nvlinks(min(a, b), max(a, b))
        return " X " if a == b else f"NV{count}" if count else "SYS"

    names = [f"GPU{gpu}" for gpu in range(gpus)]
    rows = [
        [names[a], *(cell(a, b) for b in range(gpus)), "PXB", "0-31", "0", "", "N/A"] for a in range(gpus)
    ]
    header = ["", *names, "NIC0", "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"]
    table = "\n".join(map("\t".join, [header, *rows, ["NIC0", *["PXB"] * gpus, " X "]]))
    return f"{table}\n\nLegend:\n\n  X    = Self\n  NV#  = bonded NVLinks\n\nNIC Legend:\n\n  NIC0: mlx5_0\n"


def xid_line(code, bus="3b", prefix="[ 812.004211] "):
    return f"{prefix}NVRM: Xid (PCI:0000:{bus}:00): {code}, pid=77, name=train, Ch 00000008\n"


def nccl_log(*texts, host="node01"):
    return "".join(f"{host}:310:322 [0] NCCL INFO {text}\n" for text in texts)


def watchdog(rank, sequence=812, name="ALLREDUCE", size=4096, group="0(default_pg)", group_rank=None):
    """The two lines with which a rank's watchdog reports a timeout."""
    own = rank if group_rank is None else group_rank
    start = f"[rank{rank}]:[E304 05:06:07.123456789 ProcessGroupNCCL.cpp:616]"
    return (
        f"{start} [Rank {own}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={sequence}, "
        f"OpType={name}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for 600020 milliseconds\n"
        f"{start} [PG ID 0 PG GUID {group} Rank {own}] Exception (either an error or timeout) detected by "
        f"watchdog at work: {sequence}, last enqueued NCCL work: {sequence}, last completed NCCL work: 1.\n"
    )


def p2p_test(on, off=20.0, gpus=4, access=lambda a, b: True, latency_us=2.0):
    """p2pBandwidthLatencyTest. `on(a, b)` is the GB/s with peer access."""

    def matrix(title, cell, corner="D\\D"):
        rows = (f"{a:6}" + "".join(f" {cell(a, b):>6}" for b in range(gpus)) for a in range(gpus))
        return [title, f"{corner:>6}" + "".join(f"{b:7}" for b in range(gpus)), *rows]

    def rates(between, ways=1):
        return lambda a, b: f"{900 if a == b else ways * between(a, b):.2f}"

    lines = [f"Device: {gpu}, NVIDIA L40S, pciBusID: {gpu}1, pciDeviceID: 0" for gpu in range(gpus)]
    lines += matrix("P2P Connectivity Matrix", lambda a, b: int(a == b or access(a, b)))
    lines += matrix("Unidirectional P2P=Disabled Bandwidth Matrix (GB/s)", rates(lambda *_: off))
    lines += matrix("Unidirectional P2P=Enabled Bandwidth (P2P Writes) Matrix (GB/s)", rates(on))
    lines += matrix("Bidirectional P2P=Disabled Bandwidth Matrix (GB/s)", rates(lambda *_: off, 2))
    lines += matrix("Bidirectional P2P=Enabled Bandwidth Matrix (GB/s)", rates(on, 2))
    lines += matrix("P2P=Enabled Latency (P2P Writes) Matrix (us)", lambda *_: f"{latency_us:.2f}", "GPU")
    return "\n".join([*lines, *matrix("", lambda *_: "300.00", "CPU"), ""])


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


def nccl_table(time_us=smooth_us, wrong=lambda size: 0, sizes=SIZES[3:], kind="float     sum"):
    """all_reduce_perf on four ranks, whose bus bandwidth is 1.5 times the algorithm's."""
    lines = [
        "# Collective test starting: all_reduce_perf",
        "# nThread 1 nGpus 4 minBytes 8 maxBytes 1048576 step: 2(factor) warmup iters: 5 validation: 1",
        *(
            f"#  Rank  {n} Group  0 Pid  310 on  node01 device  {n} [0000:0{n}:00] NVIDIA A100"
            for n in range(4)
        ),
        "#      size     count   type   redop   root" + "     time   algbw   busbw  #wrong" * 2,
        "#       (B)  (elements)                    " + "     (us)  (GB/s)  (GB/s)        " * 2,
    ]
    for size in sizes:
        algbw = size / time_us(size) / 1000
        figures = f"  {time_us(size):7.2f}  {algbw:6.2f}  {1.5 * algbw:6.2f}"
        lines.append(f"{size:12}  {size // 4:12}  {kind}      -1{figures}       0{figures}  {wrong(size):>6}")
    failed = any(wrong(size) not in (0, "N/A") for size in sizes)
    return "\n".join([*lines, f"# Out of bounds values : {'1 FAILED' if failed else '0 OK'}", ""])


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


def each_line(form):
    return lambda text: "".join(form.format(line) for line in text.splitlines())


_LOG = "[1700000000.123456] [node1:4242:0]  ucp_worker.c:1783 UCX  INFO  ep_cfg[1]: tag(rc_mlx5/mlx5_0:1)"
_PROSE = "2 nodes gave 3.5 times that on GPU 1: see below."
# What happens to a text on its way through mail, forums, logs and Windows.
MANGLINGS = {
    "quoted": each_line("> {}\n"),
    "quoted twice": each_line("> >{}\n"),
    "quoted in HTML": each_line("&gt; {}\n"),
    "collapsed": lambda text: re.sub(r"[ \t]+", " ", text),
    "tabs": lambda text: re.sub(r"  +", "\t", text),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "no hash marks": lambda text: text.replace("#", ""),
    "fenced": lambda text: f"Hello all,\n```text\n{text}```\nAny idea?",
    "double spaced": each_line("{}\n\n"),
    "prose between": each_line(f"{{}}\n{_PROSE}\n"),
    "log lines between": each_line(f"{{}}\n{_LOG}\n"),
    "coloured": each_line("\x1b[1;32m{}\x1b[0m\x1b[K\n"),
    "colour codes spelled out": each_line("^[[32m{}^[[0m\n"),
    "srun --label": each_line(" 0: {}\n"),
    "pdsh": each_line("node01: {}\n"),
    "dshbak": lambda text: f"{'-' * 16}\nnode01\n{'-' * 16}\n{text}",
    "mpirun --tag-output": each_line("[1,0]<stdout>:{}\n"),
    "time stamps": each_line("2025-03-04T05:06:07.1234567Z {}\n"),
    "times of day": each_line("05:06:07 {}\n"),
    "ts": each_line("Mar 04 05:06:07 {}\n"),
    "kubectl": each_line("[pod/train-0/main] 2025-03-04T05:06:07.12Z {}\n"),
    "Compose": each_line("train-1  | {}\n"),
    "torchrun": each_line("[default0]:{}\n"),
    "PyTorch under srun": each_line("0: [default0]:{}\n"),
    "grep": each_line("logs/gpu01.out:{}\n"),
    "grep -n": lambda text: "".join(f"job.log:{n}:{line}\n" for n, line in enumerate(text.splitlines(), 1)),
    "numbered": lambda text: "".join(f"[{n}] {line}\n" for n, line in enumerate(["$", *text.split("\n")])),
    "CRLF": each_line("{}\r\n"),
    "CR": each_line("{}\r"),
    "zero bytes": lambda text: text.replace("\n", "\n" + "\0" * 50, 1),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "Latin-1": lambda text: f"Grüße\n{text}".encode("latin-1"),
}
