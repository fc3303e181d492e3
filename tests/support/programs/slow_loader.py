"""slow_loader.py cpu|cuda: training that spends nearly all its time waiting for its DataLoader."""

import sys

import torch

device = sys.argv[1]


def decode_image():
    return sum(range(4_000_000))


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return torch.full((1,), float(decode_image() % 2))


weights = torch.ones((4096, 4096) if device == "cuda" else (8, 8), device=device)
for step, batch in enumerate(torch.utils.data.DataLoader(Images(), num_workers=1)):
    (weights @ weights * batch.to(device)).sum().item()
    if step == 0:
        print("ready", flush=True)
