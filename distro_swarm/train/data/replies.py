"""Lays a conversation out with the chat template, and finds the tokens of its replies."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...protocol.errors import UserError
from .messages import REASONING, Message
from .notes import note
from .records import Conversation
from .shards import NOT_SCORED, STARTS_CONVERSATION, TOKEN_BITS, Items
from .templates import TemplateFailure
from .tokenizer import Tokenizer

_STAND_IN = "\ue000\uf8fe"  # private-use characters
_FRAME_CHARS = 32  # how much of the text on each side of a reply may depend on the reply
_CLOSING_TOKENS = 3


def conversation_tokens(conversation: Conversation, tokenizer: Tokenizer, context: int) -> Items | None:
    """Flagged ids in which only the assistant's replies are scored. None if no reply fits the context."""
    layout = _Layout(conversation, tokenizer)
    encoding = tokenizer.backend.encode(layout.text, add_special_tokens=False)
    ids = np.array(encoding.ids, np.uint32)
    offsets = np.array(encoding.offsets).reshape(-1, 2)  # characters: (tokens, from and to)
    scored = np.zeros(len(ids), bool)
    for start, end in layout.reply_spans():
        inside = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
        if not len(inside):
            continue
        # The marker that ends a reply is scored too, so that the model learns to stop.
        last = inside[-1]
        closing = range(last + (offsets[last, 1] <= end), min(last + _CLOSING_TOKENS + 1, len(ids)))
        scored[inside[0] : next((at for at in closing if int(ids[at]) in tokenizer.markers), last) + 1] = True
    if not scored[1 : context + 1].any():
        note(
            f"Conversations left out for having no reply to train on in {context} tokens", conversation.place
        )
        return None
    if scored[context + 1 :].any():
        note(f"Conversations whose replies are cut at the context of {context} tokens", conversation.place)
    return flagged(ids[: context + 1], scored[: context + 1])


def flagged(ids: Items, scored: Items) -> Items:
    """One sample as a shard stores it, up to its last scored token."""
    items = np.where(scored, ids, ids | NOT_SCORED).astype(np.uint32)
    items[0] |= STARTS_CONVERSATION
    return items[: np.flatnonzero(scored)[-1] + 1]


def reply_ends(items: Items | None, tokenizer: Tokenizer) -> set[int]:
    """The markers that end the replies in a shard. Plain text has none."""
    if items is None or items.dtype != np.uint32 or items.max() <= TOKEN_BITS:
        return set()
    scored = items & NOT_SCORED == 0
    return set((items & TOKEN_BITS)[scored & ~np.append(scored[1:], False)].tolist()) & tokenizer.markers


def _unspaced(text: str) -> str:
    return "".join(text.split())


class _Layout:
    """A template is a program, so what it does with a message shows only in how its output changes."""

    def __init__(self, conversation: Conversation, tokenizer: Tokenizer) -> None:
        self._conversation, self._tokenizer = conversation, tokenizer
        try:
            self.text = tokenizer.render_chat(conversation.messages, settings=conversation.settings)
        except TemplateFailure as error:
            raise UserError(
                f"{conversation.place}: the model's chat template refuses this: {error!s:.200}",
                "Correct that record.",
            ) from None
        self._ignored = self._note_omissions()

    def _render(
        self, messages: Sequence[Message], settings: Mapping[str, Any] | None = None, *, invite: bool = False
    ) -> str:
        """Empty if the template refuses this variation."""
        settings = self._conversation.settings if settings is None else settings
        try:
            return self._tokenizer.render_chat(messages, invite_reply=invite, settings=settings)
        except TemplateFailure:
            return ""

    def _note_omissions(self) -> set[str]:
        """Returns the messages' fields that make no difference to the text."""
        place, messages, _, settings = self._conversation
        extra = {name for message in messages for name in message} - {"role", "content", *REASONING}
        ignored = {name for name in extra if self._render([_without(m, name) for m in messages]) == self.text}
        unread = [name for name in settings if self._render(messages, _without(settings, name)) == self.text]
        for name in sorted(ignored - {"tool_calls"}) + unread:
            note(f"Conversations whose field {name!r:.40} the chat template leaves out", place)
        unspaced = _unspaced(self.text)
        for message in messages:
            for name, what in (("content", "text"), (REASONING[0], "reasoning")):
                text = message.get(name, "")
                spellings = (text, json.dumps(text, ensure_ascii=False))
                if not any(_unspaced(one) in unspaced for one in spellings):
                    note(f"Messages whose {what} the chat template leaves out, in part or whole", place)
        return ignored

    def reply_spans(self) -> Iterator[tuple[int, int]]:
        place, messages, untrained, _ = self._conversation
        end = 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if index in untrained:
                note("Replies left out of the loss, as their weight or mask asks", place)
            elif "tool_calls" in message and "tool_calls" in self._ignored:
                note("Replies left out of the loss because the chat template has no tool calls", place)
            elif not index or not (message["content"].strip() or _has_more(message)):
                note("Replies left out of the loss because they are empty or have nothing before them", place)
            elif (span := self._span(index, end)) and max(span[0], end) < span[1]:
                yield max(span[0], end), span[1]
                end = span[1]
            else:
                note("Replies left out of the loss because the chat template hides them", place)

    def _span(self, index: int, earliest: int) -> tuple[int, int] | None:
        messages, text = self._conversation.messages, self.text
        # A stand-in for the reply shows where it lies, even if the prompt quotes it or the template edits it.
        stand_in = {**_without(messages[index], "tool_calls", *REASONING), "content": _STAND_IN}
        marked = self._render([*messages[:index], stand_in, *messages[index + 1 :]])
        before, found, after = marked.partition(_STAND_IN)
        head = next(filter(text.startswith, (before[: len(before) - cut] for cut in _cuts(before))), None)
        tail = next(filter(text.endswith, (after[cut:] for cut in _cuts(after))), None)
        if found and head == before and tail is not None and not _has_more(messages[index]):
            return len(head), len(text) - len(tail)
        # All that follows the invitation to reply is the model's to write, such as an opening <think>.
        invited = self._render(messages[:index], invite=True)
        is_invited = bool(invited) and text.startswith(invited)
        if found and head is not None and tail is not None:
            return min(len(head), len(invited if is_invited else head)), len(text) - len(tail)
        # Some templates refuse a tool's result without its call, and so refuse the stand-in.
        # The reply is then what it would be as the last message, less any thoughts that come first.
        if is_invited and (calls := messages[index].get("tool_calls")):
            last = self._render(messages[: index + 1]).rstrip()[len(invited) :]
            for cut in range(last.rfind(calls[0]["function"]["name"]) + 1):
                if text.startswith(last[cut:], len(invited)):
                    return len(invited), len(invited) + len(last) - cut - 1  # inside the closing marker
        reply = messages[index]["content"].strip()
        start = -1 if _has_more(messages[index]) else text.find(reply, earliest)
        return None if start < 0 else (start, start + len(reply))


def _cuts(frame: str) -> range:
    return range(min(len(frame), _FRAME_CHARS) + 1)


def _has_more(message: Message) -> bool:
    return "tool_calls" in message or REASONING[0] in message


def _without(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}
