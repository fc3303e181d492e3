"""Two NCCL ranks on one GPU, of which rank 1 comes 40 ms late: torchrun --nproc-per-node 2 nccl_ranks.py FILE

FILE holds the number of small kernels to launch in each step, and the seconds of one long absence of rank 1.
"""

import os
import sys
import time
from pathlib import Path

rank = int(os.environ["RANK"])
# NCCL refuses two ranks on one GPU unless it takes them for different hosts.
os.environ |= {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

import torch  # noqa: E402

torch.distributed.init_process_group("nccl", device_id=torch.device("cuda:0"))
x = torch.zeros(1024, device="cuda")
was_absent = False
while True:
    launches, absence_s = map(int, Path(sys.argv[1]).read_text().split())
    for _ in range(launches):
        x.mul_(0.5)
    torch.cuda.synchronize()
    if rank == 1:
        time.sleep(0.04 if was_absent or not absence_s else absence_s)
        was_absent = bool(absence_s)
    torch.distributed.all_reduce(x)
    torch.cuda.synchronize()
