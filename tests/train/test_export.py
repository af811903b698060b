"""A Hugging Face model comes out of a run as it went in, but for its training."""

import json

import pytest
import torch
import transformers

from distro_swarm.protocol.errors import FormatError, UserError
from distro_swarm.train.spec import TaskSpec
from tests.train.runs import build, opened, train
from tests.train.small_models import save_model
from tests.train.test_language_models import assert_same_logits, build_from_base, with_config
from tests.train.test_left_out import POINTER

load = transformers.AutoModelForCausalLM.from_pretrained


def config_of(run):
    return json.loads(run[1].read(TaskSpec.of(run[0]).assets["config"]))


def set_generation(folder, **settings):
    (folder / "base/generation_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("settings", ["", "lora_rank = 2", "from_scratch = true"])
def test_the_export_keeps_the_generation_config(tmp_path, settings):
    save_model(tmp_path)
    set_generation(tmp_path, eos_token_id=[0, 7], do_sample=True, temperature=0.6)
    opened(*build_from_base(tmp_path, settings)).export(tmp_path / "out")
    kept = load(tmp_path / "out").generation_config
    assert (kept.eos_token_id, kept.do_sample, kept.temperature) == ([0, 7], True, 0.6)


def test_generate_stops_where_the_export_does(tmp_path):
    save_model(tmp_path)
    assert opened(*build_from_base(tmp_path)).generate("The", 9, temperature=0)
    set_generation(tmp_path, eos_token_id=list(range(256)))
    assert opened(*build_from_base(tmp_path)).generate("The", 9, temperature=0) == ""


def test_the_export_stops_at_the_marker_that_ended_the_trained_replies(tmp_path):
    save_model(tmp_path, vocab_size=257)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "chat.jsonl").write_text('{"prompt": "Hello", "completion": "Hi"}\n' * 20)
    opened(*build(tmp_path, 'name = "base"', 'path = "chat.jsonl"')).export(tmp_path / "out")
    assert load(tmp_path / "out").generation_config.eos_token_id == [0, 256]


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("llama", ["lm_head"]),
        ("llama", ["embed_tokens"]),
        ("gpt2", ["wte", "lm_head", "c_attn"]),
        ("gemma", ["embed_tokens"]),  # its embeddings are scaled
    ],
)
def test_lora_on_a_tied_layer_exports_the_same_logits(tmp_path, kind, targets):
    save_model(
        tmp_path, kind, **{"intermediate_size": 32, "num_key_value_heads": 2} if kind == "gemma" else {}
    )
    learner = opened(*build_from_base(tmp_path, f"lora_rank = 4\nlora_targets = {targets}"))
    train(learner, rounds=3)
    learner.export(tmp_path / "out")
    assert_same_logits(learner, load(tmp_path / "out"))


def test_adapters_are_not_rounded_away_beside_bfloat16_weights(tmp_path, monkeypatch):
    save_model(tmp_path, "llama", torch.bfloat16)
    run = build_from_base(tmp_path, "lora_rank = 4")
    exact = opened(*run)
    train(exact, rounds=3)
    monkeypatch.setattr("distro_swarm.train.tasks.catalog.has_bfloat16", lambda device: True)
    halved = opened(*run)
    for name, weight in exact.weights.items():
        halved.weights[name].data.copy_(weight)
    halved.export(tmp_path / "out")
    assert_same_logits(exact, load(tmp_path / "out"))


def test_a_setting_whose_name_starts_with_an_underscore_is_kept(tmp_path):
    original = save_model(tmp_path, "opt", ffn_dim=32, _remove_final_layer_norm=True)
    learner = opened(*build_from_base(tmp_path))
    assert_same_logits(learner, original)
    learner.export(tmp_path / "out")
    assert_same_logits(learner, load(tmp_path / "out"))


def test_a_model_that_peers_could_not_rebuild_is_refused_at_once(tmp_path, monkeypatch):
    save_model(tmp_path)
    monkeypatch.setattr("distro_swarm.train.tasks.description._ACTIVE_KEYS", ("n_embd",))
    with pytest.raises(UserError, match="peers could not rebuild"):
        build_from_base(tmp_path)


def test_a_config_as_the_first_release_stored_it_gives_the_same_bits(tmp_path):
    save_model(tmp_path, "llama")
    run = build_from_base(tmp_path, "lora_rank = 2")
    new = opened(*run)
    assert [key for key in config_of(run) if key.startswith("_")] == ["_swarm"]  # which that release strips
    old = opened(*with_config(run, _swarm=None))
    train(new, old, rounds=2)
    assert old.checksum() == new.checksum()
    old.export(tmp_path / "out")
    assert load(tmp_path / "out").generation_config.eos_token_id == 0


@pytest.mark.parametrize(
    "change", [{"tie_word_embeddings": False}, {"model_type": "later"}, {"hidden_act": "x"}]
)
@pytest.mark.parametrize(("version", "remedy"), [("99.1.0", ">=99.1.0"), ("4.1.0", "==4.1.0")])
def test_a_peer_whose_transformers_builds_another_model_is_told_which_to_install(
    tmp_path, change, version, remedy
):
    save_model(tmp_path, "llama")
    run = build_from_base(tmp_path)
    facts = config_of(run)["_swarm"]
    assert facts["versions"]["transformers"] == transformers.__version__
    facts["versions"]["transformers"] = version
    run = with_config(run, _swarm=facts)
    opened(*run)  # another version alone is no obstacle
    with pytest.raises(
        UserError, match=f"has transformers {transformers.__version__}.*pip install .*transformers{remedy}"
    ):
        opened(*with_config(run, _swarm=facts, **change))


def test_a_version_from_the_swarm_never_becomes_a_command(tmp_path):
    save_model(tmp_path, "llama")
    run = build_from_base(tmp_path)
    facts = config_of(run)["_swarm"] | {"versions": {"transformers": '9" other "', "other": "9.0"}}
    with pytest.raises(FormatError) as caught:
        opened(*with_config(run, _swarm=facts, hidden_act="x"))
    assert "other" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: POINTER.encode(), "Git LFS"),
        ("tokenizer.json", lambda data: POINTER.encode(), "Git LFS"),
        ("model.safetensors", lambda data: data[:-100], "cut short"),
        ("tokenizer.json", lambda data: data[:-100], "cut short"),
        ("generation_config.json", lambda data: data[:-9], "cut short"),
        ("config.json", lambda data: b"<!doctype html>", "web page"),
    ],
)
def test_a_broken_download_of_a_model_is_named_as_one(tmp_path, name, damage, message):
    save_model(tmp_path)
    path = tmp_path / "base" / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"{name} .*{message}"):
        build_from_base(tmp_path)


def test_a_missing_part_of_the_weights_is_named(tmp_path):
    model = save_model(tmp_path)
    (tmp_path / "base/model.safetensors").unlink()
    model.save_pretrained(tmp_path / "base", max_shard_size="40KB")
    part = max((tmp_path / "base").glob("*.safetensors"))
    part.unlink()
    with pytest.raises(UserError, match=f"{part.name} is missing.*download"):
        build_from_base(tmp_path)


def test_weights_and_lora_targets_that_are_not_used_are_named(tmp_path, caplog):
    model = save_model(tmp_path, "llama")
    model.value_head = torch.nn.Linear(2, 2)
    model.save_pretrained(tmp_path / "base")
    build_from_base(tmp_path, 'lora_rank = 2\nlora_targets = ["q_proj", "v_prj"]')
    ours = " ".join(record.message for record in caplog.records if record.name.startswith("distro_swarm"))
    assert "value_head" in ours and "v_prj" in ours and "q_proj" not in ours
