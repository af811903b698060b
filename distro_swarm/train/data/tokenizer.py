"""A run's tokenizer as plain data, so that peers get it from the swarm."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from ...protocol.errors import FormatError
from ..presets import BYTE_VOCABULARY
from ..requirements import require
from .templates import RENDERER

TokenId = Annotated[int, Meta(ge=0, lt=1 << 24)]
SpecialName = Literal["bos_token", "eos_token", "pad_token", "unk_token"]
END_OF_TEXT = "<|endoftext|>"
PLAIN_CHAT_TEMPLATE = (
    "{% if tools %}Tools:\n{{ tools | tojson }}{{ '\n\n' }}{% endif %}"
    "{% for m in messages %}{{ m.role | capitalize }}:\n"
    "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if m.role == 'assistant' else '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)


class Tokenizer(msgspec.Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    """The default one makes each UTF-8 byte a token, and ends a document with byte 0."""

    definition: str | None = None  # the text of a tokenizer.json
    size: TokenId = BYTE_VOCABULARY
    end: TokenId = 0
    start: TokenId | None = None  # for a model that expects one before each document
    specials: dict[SpecialName, str] = {}
    chat_template: Annotated[str, Meta(max_length=100_000)] | None = None

    def to_bytes(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            return msgspec.json.decode(data, type=cls)
        except ValueError as error:
            raise FormatError(f"the run's tokenizer is not valid: {error!s:.200}") from None

    @classmethod
    def from_transformers(cls, loaded: Any) -> Self:
        template = loaded.chat_template
        adds_start = loaded.bos_token_id is not None and loaded.encode("a")[0] == loaded.bos_token_id
        return cls(
            definition=loaded.backend_tokenizer.to_str(),
            size=max(loaded.get_vocab().values()) + 1,
            end=loaded.eos_token_id,
            start=loaded.bos_token_id if adds_start else None,
            specials={
                name: str(token)
                for name in ("bos_token", "eos_token", "pad_token", "unk_token")
                if (token := getattr(loaded, name)) is not None
            },
            chat_template=template.get("default") if isinstance(template, dict) else template,
        )

    @classmethod
    def learned_from(cls, texts: Iterable[str], size: int) -> Self:
        """Byte-level BPE."""
        require("tokenizers", "A vocabulary larger than 256")
        import tokenizers

        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend.to_str(), backend.get_vocab_size(), specials={"eos_token": END_OF_TEXT})

    @cached_property
    def backend(self) -> Any:
        require("tokenizers", "This run's tokenizer")
        import tokenizers

        try:
            backend = tokenizers.Tokenizer.from_str(self.definition or _byte_definition())
        except Exception as error:  # the library raises nothing narrower
            raise FormatError(f"the run's tokenizer is not valid: {error!s:.200}") from None
        backend.no_truncation()
        backend.no_padding()
        return backend

    def encode(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        if self.definition is None:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, tokens: Sequence[int], *, with_markers: bool = False) -> str:
        if self.definition is None:
            return bytes(tokens).decode(errors="replace")
        return str(self.backend.decode(tokens, skip_special_tokens=not with_markers))

    @cached_property
    def markers(self) -> frozenset[int]:
        """The special tokens, one of which ends a turn in a conversation."""
        added = self.backend.get_added_tokens_decoder()
        return frozenset({self.end, *(id for id, token in added.items() if token.special)})

    @property
    def _special_tokens(self) -> dict[SpecialName, str]:
        return self.specials if self.definition else {"eos_token": "\0"}

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        invite_reply: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> str:
        """`settings` are the template's variables, such as `tools`. Raises `TemplateFailure`."""
        require("transformers", "Chat data")
        names = {str(name): token for name, token in self._special_tokens.items()} | dict(settings or {})
        return RENDERER.render(self.chat_template or PLAIN_CHAT_TEMPLATE, messages, invite_reply, names)

    def save(self, folder: Path, context: int) -> None:
        """The files that `AutoTokenizer` reads."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": context,
            "model_input_names": ["input_ids", "attention_mask"],
            "chat_template": self.chat_template or PLAIN_CHAT_TEMPLATE,
        }
        (folder / "tokenizer.json").write_text(self.definition or _byte_definition(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(
            json.dumps({**settings, **self._special_tokens}, indent=2)
        )


def _byte_definition() -> str:
    """BPE with no merges, in which a byte's id is its value.

    ASCII is spelt out, because the fallback's decoder drops a whole run of bytes if one is invalid.
    """
    end = {"id": 0, "content": "\0", "special": True}
    end |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(BYTE_VOCABULARY)}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [end],
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
            "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []},
        }
    )
