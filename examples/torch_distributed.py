"""DisTrO on a cluster: ranks exchange tiny payloads instead of all-reducing gradients.

torchrun --standalone --nproc-per-node 2 examples/torch_distributed.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

from distro_swarm import DisTrO
from distro_swarm.optim import checksum


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--init-method", default="env://", help="where the ranks meet; torchrun needs none")
    args = parser.parse_args()

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    backend = "nccl" if args.device == "cuda" else "gloo"
    dist.init_process_group(backend, args.init_method, rank=rank, world_size=ranks)

    torch.manual_seed(rank)  # each rank draws its own data; the optimizer copies rank 0's weights to all
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 4)).to(args.device)
    optimizer = DisTrO(model.parameters(), lr=3e-3, process_group=dist.group.WORLD)  # no DDP wrapper

    losses = []
    for _ in range(args.steps):
        inputs = torch.randn(256, 64, device=args.device)
        optimizer.zero_grad()
        with optimizer.looking_ahead():
            loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sin())
            loss.backward()
        optimizer.step()
        losses.append(loss.item())

    print(
        f"rank {rank}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, {optimizer.payload_bytes} bytes a step, "
        f"weights {checksum(model.state_dict()).hex()[:16]}"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
