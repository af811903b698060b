"""Lightning in a swarm."""

import lightning
import torch
from digits import Classifier, dataset, report
from torch.utils.data import DataLoader

from distro_swarm import join_swarm


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Classifier()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch)["loss"]

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.005)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 120)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


module = Module()
trainer = lightning.Trainer(max_steps=120, devices=1, gradient_clip_val=1.0, barebones=True)
join_swarm(trainer, compression=30, min_peers=2)
trainer.fit(module, DataLoader(dataset(20_000, seed=1), batch_size=128, shuffle=True))
report(module.model)
