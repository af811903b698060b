"""Accelerate in a swarm, with mixed precision and two batches to a step."""

import torch
from accelerate import Accelerator
from digits import Classifier, dataset, report
from torch.utils.data import DataLoader

from distro_swarm import SwarmOptimizer

accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
model = Classifier().to(accelerator.device)
optimizer = SwarmOptimizer(model.parameters(), lr=0.005, rounds=120, compression=30, min_peers=2)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=120)
loader = DataLoader(dataset(240 * 64, seed=1), batch_size=64, shuffle=True)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
report(accelerator.unwrap_model(model, keep_fp32_wrapper=False))
