import json

import msgspec
import pytest

from distro_swarm.protocol.errors import UserError
from distro_swarm.train.data.notes import warned
from distro_swarm.train.data.records import Conversation, row_record
from distro_swarm.train.data.sampling import Draw
from distro_swarm.train.data.shards import NOT_SCORED, TOKEN_BITS
from distro_swarm.train.data.tokenizer import Tokenizer
from distro_swarm.train.data.tokens import conversation_tokens
from distro_swarm.train.tasks.language import IGNORED
from tests.train.runs import build, opened

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


def talk(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def scored_text(messages, template=TEMPLATE, context=400, **fields):
    tokenizer = msgspec.structs.replace(Tokenizer.learned_from(["say yes no"], 270), chat_template=template)
    conversation = row_record({"messages": messages, **fields}, ["messages"], "here")
    flagged = conversation_tokens(conversation, tokenizer, context)
    if flagged is None:
        return None
    ids = (flagged & TOKEN_BITS)[flagged & NOT_SCORED == 0].tolist()
    return tokenizer.backend.decode(ids, skip_special_tokens=False)


def test_only_replies_and_their_end_markers_are_scored():
    messages = [{"role": "system", "content": "yes"}, *talk("say yes", "yes", "say nö", "nö")]
    assert scored_text(messages) == "yes<|endoftext|>nö<|endoftext|>"


END = "<|endoftext|>"
# As reasoning models' templates do, it respaces the last reply's thoughts and drops the earlier ones.
THINKING = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]\n"
    "{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') %}"
    "{% if m.role == 'assistant' and loop.last %}<think>\n{{ thought | trim }}\n</think>\n\n{% endif %}"
    "{{ parts[-1] | trim }}{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>"
    "{% endfor %}{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
# It refuses a result that follows no call.
STRICT = (
    "{% for m in messages if m.role == 'tool' and not messages[1].tool_calls %}"
    "{{ raise_exception('no call') }}{% endfor %}" + THINKING
)
FUNCTION = {"name": "add", "arguments": '{"a": 2}'}
CALLED = '{"name": "add", "arguments": {"a": 2}}'


def calling(**call):
    result = {"role": "tool", "content": "five"}
    reply = {"role": "assistant", "content": None, **(call or {"tool_calls": [{"function": FUNCTION}]})}
    return [*talk("sum?"), reply, result, *talk("", "5")[1:], *talk("bye")]


@pytest.mark.parametrize(
    "field", [{"weight": 0}, {"weight": "0"}, {"Train": False}, {"loss": False}, {"masked": True}]
)
def test_a_reply_that_is_switched_off_is_context_only(field):
    messages = talk("a", "A bad reply", "b", "yes")
    messages[1] |= field
    messages[3] |= {"weight": 1}
    assert scored_text(messages) == f"yes{END}"


def test_a_weight_that_cannot_be_honoured_is_refused():
    with pytest.raises(UserError, match=r"here: message 2 has the weight 0.5"):
        scored_text([*talk("a"), {"role": "assistant", "content": "b", "weight": 0.5}])


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "<think>hm</think>yes"},
        {"content": "yes", "reasoning_content": "hm"},
        {"content": "yes", "thinking": "hm"},
        {"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "yes"}]},
    ],
)
def test_reasoning_is_trained_as_the_template_lays_it_out(reply):
    messages = [*talk("say yes"), {"role": "assistant", **reply}]
    assert scored_text(messages, THINKING) == f"<think>\nhm\n</think>\n\nyes{END}"


@pytest.mark.parametrize("template", [THINKING, STRICT])
@pytest.mark.parametrize("call", [{}, {"function_call": FUNCTION}])
def test_a_tool_call_is_trained_and_its_result_is_not(template, call):
    assert scored_text(calling(**call), template) == f"<call>{CALLED}</call>{END}5{END}"


def test_the_plain_template_lays_out_reasoning_and_tool_calls():
    messages = calling()
    messages[3]["reasoning_content"] = "hm"
    assert scored_text(messages, None) == f"<tool_call>{CALLED}</tool_call>{END}<think>hm</think>5{END}"


def test_a_rows_tools_and_template_settings_reach_the_template():
    template = "{{ raise_exception(tools[0].name ~ mode) }}"
    with pytest.raises(UserError, match="addfast"):
        scored_text(
            talk("a", "b"), template, tools='[{"name": "add"}]', chat_template_kwargs={"mode": "fast"}
        )


@pytest.mark.parametrize(
    ("messages", "options", "scored", "named"),
    [
        (calling(), {}, f"5{END}", "tool calls"),
        (talk("a", "b"), {"tools": [{"name": "add"}]}, f"b{END}", "'tools'"),
        ([{"role": "user", "content": "a", "mood": "x"}, *talk("a", "b")], {}, f"b{END}", "'mood'"),
        ([*talk("a"), {"role": "assistant", "content": "b", "reasoning": "hm"}], {}, f"b{END}", "reasoning"),
        (talk("a", "<think>hm</think>b", "c"), {"template": THINKING}, f"b{END}", "in part or whole"),
        (talk("a", "b", "c" * 99, "d"), {"context": 60}, f"b{END}", "cut at the context"),
        ([*talk("", "hi")[1:], *talk("a", "b")], {}, f"b{END}", "nothing before"),
    ],
)
def test_what_a_conversation_loses_is_named(caplog, messages, options, scored, named):
    with warned():
        assert scored_text(messages, **options) == scored
    (message,) = caplog.messages
    assert named in message and "here" in message


def test_a_conversation_whose_reply_is_out_of_reach_is_left_out():
    assert scored_text(talk("x" * 50, "yes"), context=20) is None


def test_a_template_that_refuses_a_conversation_names_the_record():
    with pytest.raises(UserError, match=r"here: .*roles must alternate"):
        scored_text(talk("a", "b"), "{{ raise_exception('roles must alternate') }}")


def test_a_template_cannot_reach_python():
    with pytest.raises(UserError, match="unsafe"):
        scored_text(talk("a", "b"), "{{ messages.__class__.__mro__ }}")


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("{{ messages[0].content * 10**10 }}", "memory"),
        ("{{ messages[0].content * 10**7 }}", "too long"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "took over"),
    ],
)
def test_a_template_cannot_take_the_machine(template, complaint, monkeypatch):
    if complaint == "took over":
        monkeypatch.setattr("distro_swarm.train.data.templates.MOST_SECONDS", 0.5)
    with pytest.raises(UserError, match=complaint):
        scored_text(talk("a", "b"), template)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"Role": "User", "Content": "a"}, {"role": "ASSISTANT", "content": [{"text": "b"}]}]},
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        {"messages": json.dumps(talk("a", "b"))},
        {"prompt": "a", "completion": "b"},
    ],
)
def test_the_usual_layouts_give_the_same_conversation(row):
    assert row_record(row, list(row), "here") == Conversation("here", talk("a", "b"))


def test_a_batch_holds_whole_conversations_and_scores_only_replies(tmp_path):
    rows = [json.dumps({"messages": talk("?" * (number % 5 + 1), "ok")}) for number in range(30)]
    (tmp_path / "chat.jsonl").write_text("\n".join(rows))
    batch = opened(*build(tmp_path, data='path = "chat.jsonl"')).objective.batch(Draw(b"", b"", 1), range(6))
    for inputs, targets in zip(batch.inputs, batch.targets, strict=True):
        assert bytes(inputs.tolist()).startswith(b"User:\n?")
        assert bytes(targets[targets != IGNORED].tolist()) == b"ok\0"
    assert batch.scored == 18


def test_conversations_and_plain_text_do_not_mix(tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": talk("a", "b")}))
    with pytest.raises(UserError, match="mixes conversations with plain text"):
        build(tmp_path, data='path = ["chat.jsonl", "text.txt"]')
