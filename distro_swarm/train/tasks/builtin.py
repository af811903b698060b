"""The built-in Llama as a task. With the byte vocabulary it needs no Hugging Face library."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from ...protocol.limits import MIB
from ..data.reading import read_records
from ..data.records import Conversation, Document
from ..data.sources import Progress, Source, no_progress
from ..data.tokenizer import Tokenizer
from ..llama import NORM_EPSILON, ROPE_BASE, Llama
from ..presets import BYTE_VOCABULARY, LlamaShape
from ..runfile import RunFile
from ..spec import LlamaSpec
from .hub import load_tokenizer
from .language import LanguageObjective, text_encoder
from .objective import Draft, ExportOptions, Opening

VOCABULARY_SAMPLE_CHARS = 32 * MIB
COMPILED_FROM_PARAMETERS = 100_000_000  # a smaller model's run may be over before compiling has paid


def draft_llama(run_file: RunFile, shape: LlamaShape, sources: Sequence[Source], progress: Progress) -> Draft:
    tokenizer = _choose_tokenizer(run_file, shape, sources, progress)
    if tokenizer.size > shape.vocabulary:
        raise run_file.error(
            f"the tokenizer has {tokenizer.size:,} tokens, and the model {shape.vocabulary:,}.",
            f"Set [model] vocabulary = {tokenizer.size}.",
        )
    encoder = text_encoder(tokenizer, shape.vocabulary, shape.context)
    return Draft(LlamaSpec(shape), Llama(shape), {"tokenizer": tokenizer.to_bytes()}, encoder, shape.context)


def _choose_tokenizer(
    run_file: RunFile, shape: LlamaShape, sources: Sequence[Source], progress: Progress
) -> Tokenizer:
    if run_file.model.tokenizer:
        return load_tokenizer(run_file.folder_or_name(run_file.model.tokenizer))
    if shape.vocabulary <= BYTE_VOCABULARY:
        return Tokenizer()
    if run_file.model.weights:
        weights = run_file.resolve(run_file.model.weights)
        return load_tokenizer(str(weights.parent if weights.is_file() else weights))
    if not any(any(_sample_text(source, 1, no_progress)) for source in sources):
        raise run_file.error(
            "this model's tokenizer is learned from the run's text, and the run has none to read.",
            "Name one as [model] tokenizer, or set vocabulary = 256 to train on bytes.",
        )
    share = VOCABULARY_SAMPLE_CHARS // len(sources)
    texts = [text for source in sources for text in _sample_text(source, share, progress)]
    return Tokenizer.learned_from(texts, shape.vocabulary)


def _sample_text(source: Source, chars: int, progress: Progress) -> Iterator[str]:
    size = 0
    for record in read_records(source, no_progress):
        if isinstance(record, Conversation):
            record = Document(record.place, [message["content"] for message in record.messages])
        for text in record.pieces if isinstance(record, Document) else ():
            yield text
            progress("Learning a vocabulary", size := size + len(text), None)
            if size >= chars:
                return


class LlamaObjective(LanguageObjective):
    def __init__(self, spec: LlamaSpec, opening: Opening) -> None:
        self._shape = shape = spec.shape
        opening.check_size(shape.parameters)
        self.is_worth_compiling = shape.parameters >= COMPILED_FROM_PARAMETERS
        super().__init__(Llama(shape), opening, shape.vocabulary, shape.context)

    def logits(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens)
        return logits

    def export(self, folder: Path, options: ExportOptions) -> None:
        shape, stops = self._shape, sorted({self.tokenizer.end, *self._reply_ends})
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": str(options.dtype).removeprefix("torch."),
            "vocab_size": shape.vocabulary,
            "hidden_size": shape.width,
            "intermediate_size": shape.feed_forward,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads or shape.heads,
            "max_position_embeddings": shape.context,
            "hidden_act": "silu",
            "rms_norm_eps": NORM_EPSILON,
            "rope_theta": ROPE_BASE,
            "tie_word_embeddings": False,
            "bos_token_id": self.tokenizer.start,
            "eos_token_id": stops if len(stops) > 1 else stops[0],
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        super().export(folder, options)
        self.tokenizer.save(folder, shape.context)
