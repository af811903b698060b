import json

import msgspec
import pytest

from distro_swarm.protocol.errors import UserError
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


def scored_text(messages, template=TEMPLATE, context=200):
    tokenizer = msgspec.structs.replace(Tokenizer.learned_from(["say yes no"], 270), chat_template=template)
    flagged = conversation_tokens(Conversation("here", messages), tokenizer, context)
    if flagged is None:
        return None
    ids = (flagged & TOKEN_BITS)[flagged & NOT_SCORED == 0].tolist()
    return tokenizer.backend.decode(ids, skip_special_tokens=False)


def test_only_replies_and_their_end_markers_are_scored():
    messages = [{"role": "system", "content": "yes"}, *talk("say yes", "yes", "say nö", "nö")]
    assert scored_text(messages) == "yes<|endoftext|>nö<|endoftext|>"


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
