"""Next-token prediction, on plain text or on the replies in conversations."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from ...optim.transfers import upload
from ...protocol.errors import FormatError, UserError
from ..data.dealt import Place, sampler_for
from ..data.reading import read_records
from ..data.replies import reply_ends
from ..data.sampling import Draw
from ..data.shards import NOT_SCORED, SHARD_TOKENS, STARTS_CONVERSATION, TOKEN_BITS, Items, decode_shard
from ..data.sources import Progress, Source
from ..data.templates import TemplateFailure
from ..data.tokenizer import Tokenizer
from ..data.tokens import tokenize
from . import token_loss
from .objective import Encoder, ExportOptions, Objective, Opening, spread
from .receipts import picking
from .token_loss import IGNORED, losses_in_parts, token_losses

EVALUATION_BATCH_TOKENS = 1_024
TOP_K = 40


def text_encoder(tokenizer: Tokenizer, vocabulary: int, context: int) -> Encoder:
    def pieces(source: Source, progress: Progress) -> Iterator[tuple[int, Items]]:
        return tokenize(read_records(source, progress), tokenizer, vocabulary, context)

    def count(items: Items) -> tuple[int, int]:
        scored = int((items & NOT_SCORED == 0).sum()) if items.itemsize == 4 else len(items)
        return len(TokenShard(items, vocabulary, context)), scored

    return Encoder(pieces, SHARD_TOKENS, context + 1, count, tokenizer, vocabulary)


class TokenBatch(NamedTuple):
    inputs: Tensor  # (samples, length), padded on the right, where causal attention never looks
    targets: Tensor  # (samples, length), IGNORED where not scored
    scored: int
    receipt: tuple[bytes, int] | None = None  # if it gets one: its seed, and the first sample's number


class TokenShard:
    """A sample is a window of text that starts anywhere, or one whole conversation."""

    def __init__(self, items: Items, vocabulary: int, context: int) -> None:
        wide = items.dtype == np.uint32
        if (
            items.ndim != 1
            or items.itemsize > 4
            or (items & TOKEN_BITS if wide else items).max() >= vocabulary
        ):
            raise FormatError("a shard does not hold this model's tokens")
        self._items, self._context = items, context
        self._spans: Items | None = None  # (conversations, from and to)
        if wide and items.max() > TOKEN_BITS:
            starts = np.flatnonzero(items & STARTS_CONVERSATION)
            ends = np.minimum(np.append(starts[1:], len(items)), starts + context + 1)
            scored_before = np.append(0, np.cumsum(items & NOT_SCORED == 0))
            self._spans = np.stack([starts, ends], 1)[scored_before[ends] > scored_before[starts + 1]]

    def check_trainable(self) -> "TokenShard":
        if not len(self):
            raise FormatError("a shard holds no whole sample")
        return self

    def __len__(self) -> int:
        """How many samples cover it once."""
        return -(-(len(self._items) - 1) // self._context) if self._spans is None else len(self._spans)

    def __getitem__(self, index: int) -> Items:
        if self._spans is None:
            return self._items[index * self._context : (index + 1) * self._context + 1]
        return self._items[slice(*self._spans[index])]

    def cut(self, choice: int | Place) -> Items:
        """The sample in that place, or the one that random bits pick."""
        starts = max(1, len(self._items) - self._context)
        if self._spans is not None:
            return self[(choice.number if isinstance(choice, Place) else choice) % len(self)]
        if isinstance(choice, Place):
            choice = min(choice.number % len(self) * self._context, starts - 1) + choice.shift % self._context
        start = choice % starts
        return self._items[start : start + self._context + 1]


class LanguageObjective(Objective):
    encoder: Encoder

    def __init__(self, model: nn.Module, opening: Opening, vocabulary: int, context: int) -> None:
        tokenizer = Tokenizer.from_bytes(opening.asset("tokenizer"))
        self.encoder = text_encoder(tokenizer, vocabulary, context)
        corpus = opening.corpus(self.encoder)
        if max(tokenizer.size - 1, tokenizer.end, tokenizer.start or 0) >= vocabulary:
            raise FormatError("the run's tokenizer has more tokens than its model")
        self.model, self.tokenizer, self.sample_tokens = model, tokenizer, context
        self._vocabulary = vocabulary
        self._head: nn.Module | None = cast(Any, model).get_output_embeddings()
        self.width: int = getattr(self._head, "in_features", 0)  # of its hidden states
        self._sampler = sampler_for(
            corpus, lambda items: TokenShard(items, vocabulary, context).check_trainable(), context
        )
        self._corpus = corpus
        self._held_out = None if corpus.held_out is None else TokenShard(corpus.held_out, vocabulary, context)
        self._reply_ends = reply_ends(corpus.held_out, tokenizer)

    def prepare_to_train(self) -> None:
        self.model.eval()  # dropout would add noise to gradients that are about to be reduced to signs

    @abstractmethod
    def logits(self, tokens: Tensor) -> Tensor:
        """(samples, length) -> (samples, length, vocabulary)"""

    def batch(self, draw: Draw, numbers: range) -> TokenBatch:
        substitutions = self._sampler.substitutions
        picks = (self._sampler.sample(draw, number) for number in numbers)
        batch = self._stack([shard.cut(choice) for shard, choice in picks])
        is_claimed = draw.has_receipt and self._sampler.substitutions == substitutions
        seed = draw.number("receipt", draw.slot).to_bytes(8)
        return batch._replace(receipt=(seed, numbers.start)) if is_claimed else batch

    def _shard(self, number: int) -> TokenShard:
        items = decode_shard(self._corpus.blobs.stream(self._corpus.shards[number]))
        return TokenShard(items, self._vocabulary, self.sample_tokens)

    @cached_property
    def shard_sizes(self) -> list[int]:
        """Of a peer's own data, in samples that do not overlap."""
        return [len(self._shard(number)) for number in range(len(self._corpus.shards))]

    def singles(self, shard: int, samples: Sequence[int]) -> Iterator[TokenBatch]:
        if samples:
            opened = self._shard(shard)
            yield from (self._stack([opened[sample]]) for sample in samples)

    def _stack(self, rows: Sequence[Items]) -> TokenBatch:
        flagged = np.full((len(rows), max(map(len, rows))), NOT_SCORED, np.int64)
        for index, row in enumerate(rows):
            flagged[index, : len(row)] = row
        tokens = flagged & TOKEN_BITS
        targets = np.where(flagged & NOT_SCORED, IGNORED, tokens)[:, 1:]
        return TokenBatch(
            torch.from_numpy(tokens[:, :-1]), torch.from_numpy(targets), int((targets != IGNORED).sum())
        )

    def loss(self, batch: TokenBatch) -> tuple[Tensor, int]:
        if not batch.receipt:
            return self._loss(batch)
        (seed, first), scored = batch.receipt, batch.targets != IGNORED
        lengths = (scored * torch.arange(1, scored.shape[1] + 1)).amax(1)
        embedding = cast(Any, self.model).get_input_embeddings()
        with picking(embedding, seed, lengths, partial(self.picks.__setitem__, first)):
            return self._loss(batch)

    def _loss(self, batch: TokenBatch) -> tuple[Tensor, int]:
        inputs, targets = upload(batch.inputs, self.device), upload(batch.targets, self.device)
        if self._head is not None and targets.numel() * self._vocabulary > token_loss.LOGITS_AT_ONCE:
            losses = losses_in_parts(self._head, lambda: self.logits(inputs), targets, self._vocabulary)
            if losses is not None:
                return losses.sum(), batch.scored
            self._head = None
        return token_losses(self.logits(inputs), targets).sum(), batch.scored

    def held_out(self, samples: int | None) -> Iterator[TokenBatch]:
        return self._batches(self._held_out, samples) if self._held_out else iter(())

    def batches_of(self, items: Items, samples: int | None) -> Iterator[TokenBatch]:
        return self._batches(TokenShard(items, self._vocabulary, self.sample_tokens), samples)

    def batches_in(self, source: Source, samples: int | None) -> Iterator[TokenBatch]:
        for block in self.encoder.blocks(source, only_first=samples is not None):
            yield from self.batches_of(block, samples)

    def _batches(self, shard: TokenShard, samples: int | None) -> Iterator[TokenBatch]:
        for indices in spread(len(shard), samples, max(1, EVALUATION_BATCH_TOKENS // self.sample_tokens)):
            yield self._stack([shard[index] for index in indices])

    def quick_samples(self, parameters: int) -> int:
        tokens = min(max(int(1e10 / parameters), 2_048), 16_384)
        return max(2, tokens // self.sample_tokens)

    def card_metadata(self, options: ExportOptions) -> dict[str, str]:
        return {"library_name": "transformers", "pipeline_tag": "text-generation"}

    def generate(self, prompt: str, max_tokens: int, *, temperature: float, seed: int, chat: bool) -> str:
        tokenizer = self.tokenizer
        try:
            if chat:
                prompt = tokenizer.render_chat([{"role": "user", "content": prompt}], invite_reply=True)
            tokens = tokenizer.encode([prompt])[0].tolist()
        except TemplateFailure as error:
            raise UserError(f"The model's chat template fails: {error}.", "Leave out --chat.") from None
        except (UnicodeEncodeError, TypeError):
            raise UserError(
                "The prompt is not valid text.", "Set the terminal's encoding to UTF-8."
            ) from None
        if tokenizer.start is not None and not chat:
            tokens.insert(0, tokenizer.start)
        tokens = tokens or [tokenizer.end]
        known = len(tokenizer.decode(tokens))  # decoding the new tokens alone could drop a leading space
        generator = torch.Generator().manual_seed(seed)

        def choose(logits: Tensor) -> int:
            logits = logits[: tokenizer.size].float().cpu()
            if not logits.max().isfinite():
                raise UserError("The model's output is not finite.", "Train it again with a lower lr.")
            best = logits.topk(min(TOP_K, len(logits)) if temperature > 0 else 1)
            odds = ((best.values - best.values[0]) / max(temperature, 1e-6)).softmax(0)
            return int(best.indices[torch.multinomial(odds, 1, generator=generator)])

        stops = tokenizer.markers if chat else frozenset({tokenizer.end})
        most = len(tokens) + max_tokens
        with torch.no_grad():
            while len(tokens) < most:
                tokens += self.following(tokens, most - len(tokens), choose, stops)
                if tokens[-1] in stops:
                    tokens.pop()
                    break
        return tokenizer.decode(tokens)[known:]

    def following(
        self, tokens: list[int], most: int, choose: Callable[[Tensor], int], stops: frozenset[int]
    ) -> list[int]:
        """From one to `most` more tokens, of which only the last may be a stop."""
        return [choose(self.logits(torch.tensor([tokens[-self.sample_tokens :]], device=self.device))[0, -1])]
