"""What is trained: a model, its text, and who draws which batch. Every method sees the same tokens."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor, nn

from benchmarks.tasks.corpora import prose
from distro_swarm.train.data.tokenizer import Tokenizer
from distro_swarm.train.llama import PRESETS, Llama
from distro_swarm.train.stdlib_text import stdlib_files


@dataclass(frozen=True)
class Setting:
    peers: int
    sequences: int  # per peer and round
    context: int
    rounds: int
    width: int = 128
    layers: int = 2
    own_text: bool = False  # a text file of the user's instead of the standard library
    finetune: str = ""  # a Hugging Face model to start from
    held_out_sequences: int = 1024
    trains: str = "all"  # or "blocks", the matrices of its layers, or "lora"
    vocabulary: int = 256  # a larger one is learned from the training text, by BPE


def _finetuning(model: str, **settings) -> Setting:
    return Setting(2, sequences=2, context=128, rounds=30, finetune=model, held_out_sequences=32, **settings)


SETTINGS = {
    "toy": Setting(peers=2, sequences=2, context=16, rounds=10, width=64, layers=1, held_out_sequences=8),
    "tiny": Setting(peers=4, sequences=8, context=64, rounds=500),
    "wide": Setting(peers=8, sequences=8, context=64, rounds=200, width=256, layers=4, own_text=True),
    "crowd": Setting(peers=32, sequences=8, context=64, rounds=200),
    # Each of these trains on 20 tokens for each parameter.
    "bpe-32": Setting(peers=4, sequences=8, context=64, rounds=582, width=32, vocabulary=512),
    "bpe-64": Setting(peers=4, sequences=16, context=64, rounds=842, width=64, vocabulary=512),
    "bpe-96": Setting(peers=4, sequences=32, context=64, rounds=826, width=96, vocabulary=512),
    "finetune": _finetuning("distilbert/distilgpt2", own_text=True, trains="blocks"),
    "finetune-12": _finetuning("openai-community/gpt2", own_text=True, trains="blocks"),
    "smollm2": _finetuning("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "pythia": _finetuning("EleutherAI/pythia-70m"),
    "smollm2-lora": _finetuning("HuggingFaceTB/SmolLM2-135M-Instruct", trains="lora"),
}


class Problem:
    def __init__(self, setting: Setting, seed: int, text: Path | None) -> None:
        self.setting = setting
        self.seed = seed
        torch.manual_seed(seed)
        self.model = _pretrained_model(setting) if setting.finetune else _fresh_model(setting)
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self._train, self._held_out = _tokens(setting, text)

    def gradients(self, round: int, peers: range) -> dict[str, Tensor]:
        """The mean gradient, at the model's present weights, of these peers' batches for a round."""
        self.model.zero_grad()
        for first in range(0, len(peers), 2):  # two peers' activations still fit the cache
            group = peers[first : first + 2]
            (self.training_loss(round, group) * len(group) / len(peers)).backward()
        return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}

    def training_loss(self, round: int, peers: range) -> Tensor:
        return self._loss(self._train, np.concatenate([self._starts(round, peer) for peer in peers]))

    @torch.no_grad()
    def held_out_loss(self) -> float:
        last = len(self._held_out) - self.setting.context - 1
        starts = np.linspace(0, last, self.setting.held_out_sequences).astype(np.int64)
        return float(np.mean([self._loss(self._held_out, batch).item() for batch in starts.reshape(-1, 8)]))

    def _starts(self, round: int, peer: int) -> np.ndarray:
        random = np.random.default_rng([self.seed, round, peer])
        return random.integers(len(self._train) - self.setting.context, size=self.setting.sequences)

    def _loss(self, tokens: np.ndarray, starts: np.ndarray) -> Tensor:
        batch = torch.from_numpy(tokens[starts[:, None] + np.arange(self.setting.context + 1)]).long()
        output = self.model(batch[:, :-1])
        return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), batch[:, 1:].flatten())


def _fresh_model(setting: Setting) -> nn.Module:
    width = setting.width
    shape = replace(PRESETS["tiny"], width=width, feed_forward=3 * width, layers=setting.layers)
    return Llama(replace(shape, vocabulary=setting.vocabulary))


def _pretrained_model(setting: Setting) -> nn.Module:
    """Without dropout."""
    import peft
    from transformers import AutoModelForCausalLM

    model: nn.Module = AutoModelForCausalLM.from_pretrained(setting.finetune).float().eval()
    if setting.trains == "lora":
        return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    if setting.trains == "blocks":
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".h." in name and parameter.ndim == 2)
    return model


def _tokens(setting: Setting, text: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out tokens: every tenth library file, or the last tenth of a text, is held out."""
    if not (setting.own_text or setting.finetune):
        return _library_tokens(setting.vocabulary)
    if setting.own_text and text is None:
        raise SystemExit("This setting trains on a text file of yours. Name one with --text.")
    if setting.finetune:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(setting.finetune)
        content = text.read_text(encoding="utf-8") if setting.own_text else prose()
        tokens = np.array(tokenizer(content, verbose=False).input_ids)
    else:
        tokens = np.fromfile(text, np.uint8)
    split = len(tokens) * 9 // 10
    return tokens[:split], tokens[split:]


@cache
def _library_tokens(vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    files = [path.read_bytes() for path in stdlib_files()]
    parts = [content for index, content in enumerate(files) if index % 10], files[::10]
    if vocabulary == 256:
        train, held_out = (np.frombuffer(b"".join(part), np.uint8).copy() for part in parts)
    else:
        texts = [[content.decode(errors="replace") for content in part] for part in parts]
        encode = Tokenizer.learned_from(texts[0], vocabulary).backend.encode
        train, held_out = (np.concatenate([encode(text).ids for text in part]) for part in texts)
    return train, held_out
