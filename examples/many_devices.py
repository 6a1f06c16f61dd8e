"""Train a small model under torchrun, with DDP, FSDP2 or tensor parallelism."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import sferic

WIDTH = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def parallelize(blocks, mode, mesh):
    """Each block is jitted by itself, as FSDP needs. The others could also take one trace for the model."""
    model = nn.Sequential(*blocks)
    if mode == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if mode == "fsdp":
        for block in blocks:
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    plan = {"*.gate": ColwiseParallel(), "*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=["ddp", "fsdp", "tp"], default="ddp")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")

    torch.manual_seed(0)
    blocks = [sferic.jit(Block().to(device), strict=True) for _ in range(2)]
    model = parallelize(blocks, options.mode, init_device_mesh(device.type, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
    torch.manual_seed(0 if options.mode == "tp" else dist.get_rank())  # tensor parallelism shares its data
    for step in range(1, options.steps + 1):
        x = torch.randn(32, WIDTH, device=device)
        loss = F.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step in (1, options.steps):
            print(f"step {step}: loss {loss.item():.4f} ({options.mode}, {dist.get_backend()})")
    if dist.get_rank() == 0:
        print(sferic.last_traces(blocks[-1])[-1])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
