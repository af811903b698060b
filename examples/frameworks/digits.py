"""A small task for the examples here: which of ten noisy shapes is this? Its model has batch norm."""

import os

import torch
from torch import nn
from torch.utils.data import StackDataset

SHAPES = torch.randn(10, 1, 8, 8, generator=torch.Generator().manual_seed(0))


def dataset(size: int, seed: int) -> StackDataset:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(10, (size,), generator=generator)
    return StackDataset(
        x=SHAPES[labels] + 1.5 * torch.randn(size, 1, 8, 8, generator=generator), labels=labels
    )


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 128), nn.BatchNorm1d(128), nn.GELU(), nn.Linear(128, 10)
        )

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.layers(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def report(model: Classifier) -> None:
    torch.save(model.state_dict(), os.environ.get("OUT", "classifier.pt"))
    test = dataset(10_000, seed=2).datasets
    guesses = model.cpu().eval()(**test)["logits"].argmax(1)
    print(f"Accuracy: {(guesses == test['labels']).float().mean():.4f}")
