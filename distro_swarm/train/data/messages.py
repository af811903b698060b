"""One message of a conversation, from any of its usual spellings to the one that chat templates read."""

from typing import Any

from ...protocol.errors import UserError
from .fields import Fields, parsed, plain_name, tidy

Message = dict[str, Any]

REASONING = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them
_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_TRUTH = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
# The value with which each field keeps a reply out of the loss.
_SWITCHES = {"weight": 0, "train": 0, "training": 0, "loss": 0, "loss_mask": 0, "masked": 1}


def read_message(turn: object, number: int, place: str) -> tuple[Message, bool]:
    """The message, and whether it is to be trained on."""
    fields, where = Fields(turn if isinstance(turn, dict) else {}, place), f"{place}: message {number}"
    has_text = any(fields.peek(name) is not None for name in ("content", "value"))
    role, content = fields.take("role", "from"), fields.take("content", "value") or ""
    reasoning = [fields.take(name) for name in REASONING]
    calls = fields.take_json("tool_calls", list) or list(filter(None, [fields.take("function_call")]))
    if isinstance(content, list):
        content, thoughts = _joined_parts(content, where)
        reasoning.append(thoughts)
    thought = next(filter(None, reasoning), "")
    if not all(isinstance(text, str) for text in (role, content, thought)) or not (
        has_text or calls or thought
    ):
        raise UserError(
            f"{where} lacks a role or its text.", 'Write each as {"role": "user", "content": "..."}.'
        )
    role = _ROLE_ALIASES.get(plain_name(role), plain_name(role))
    if role not in _ROLES:  # a misspelt "assistant" would quietly drop its replies from the loss
        raise UserError(f"{where} has the unknown role {role!r:.40}.", f"Use one of: {', '.join(_ROLES)}.")

    is_trained = role == "assistant"
    for name, off in _SWITCHES.items():
        value = fields.peek(name)
        setting = _TRUTH.get(plain_name(value))
        if setting == off:
            is_trained = False
            fields.take(name)
        elif role == "assistant" and fields.take(name) is not None and setting is None:
            raise UserError(f"{where} has the {name} {value!r:.40}.", "Use 0 or 1, or false or true.")
    message = {**fields.rest(), "role": role, "content": tidy(content, place)}
    if thought:
        message |= dict.fromkeys(REASONING, tidy(thought, place))
    if calls:
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
    return message, is_trained


def _joined_parts(parts: list[Any], where: str) -> tuple[str, str]:
    """The text, and the reasoning."""
    texts, thoughts = "", ""
    for part in parts:
        fields = Fields(part if isinstance(part, dict) else {}, where)
        kind, text = fields.take("type"), fields.peek("thinking") or fields.peek("text")
        if not isinstance(text, str):
            raise UserError(f"{where} has a part that is not text ({kind!r:.40}).", "Remove that part.")
        if kind in REASONING:
            thoughts += text
        else:
            texts += text
    return texts, thoughts


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    """Templates write the arguments as JSON, so JSON text would be quoted twice."""
    if not (isinstance(call, dict) and "function" in call):
        call = {"function": call}
    function = parsed(call["function"], dict, "tool_calls", where)
    if not isinstance(function.get("name"), str):
        raise UserError(f"{where} calls a tool that has no name.", "Correct that record.")
    arguments = parsed(function.get("arguments") or {}, dict, "arguments", where)
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}
