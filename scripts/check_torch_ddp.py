"""Trains through the backend in two processes of DistributedDataParallel, and in PyTorch in one.

python scripts/check_torch_ddp.py
"""

import os
import tempfile
import warnings
from pathlib import Path

import torch
from torch import distributed, nn

PROCESSES = 2


def new_model():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(20000, 16), layer, nn.Flatten(), nn.Linear(6 * 16, 3000))


def train(run, rows):
    torch.manual_seed(1)
    optimiser = torch.optim.SGD(run.parameters(), 0.1)
    for _ in range(5):
        ids, labels = torch.randint(50, (8, 6)), torch.randint(5, (8,))
        optimiser.zero_grad()
        nn.functional.cross_entropy(run(ids[rows]), labels[rows]).backward()
        optimiser.step()


def worker(rank, meeting):
    warnings.filterwarnings("error", "Kina")  # all of it must run in Kina
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", meeting, rank=rank, world_size=PROCESSES)
    model, alone = new_model(), new_model()
    # The model fills more than one bucket, so Dynamo cuts it into several graphs.
    shared = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    train(torch.compile(shared, backend="kina"), slice(rank, None, PROCESSES))
    train(alone, slice(None))
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-5)
    pairs = zip(model.parameters(), alone.parameters(), strict=True)
    print(f"process {rank} agrees within {max((a - b).abs().max() for a, b in pairs):.1e}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (Path(folder, "meeting").as_uri(),), PROCESSES)
