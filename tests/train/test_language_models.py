import json
import math

import msgspec
import peft
import pytest
import torch
import transformers

from distro_swarm.protocol.errors import FormatError, UserError
from distro_swarm.train.data.tokenizer import Tokenizer
from distro_swarm.train.spec import TaskSpec
from tests.train.runs import MINI_LLAMA, TEXT, build, compute, opened, train
from tests.train.small_models import ARCHITECTURES, save_model

TOKENS = torch.arange(1, 21)[None]


def build_from_base(folder, settings=""):
    return build(folder, f'name = "base"\n{settings}', swarm="token_cap = 64")


def assert_same_logits(learner, model):
    learner.objective.prepare_to_measure()
    torch.testing.assert_close(learner.objective.logits(TOKENS), model(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("layers", "size", "settings", "lr"),
    [
        (1, 0.5, "", 7.5e-4),
        (30, 0.5, "", 1.5e-4),
        (1, 0.02, "", 6e-5),
        (30, 0.5, "lora_rank = 4", 3e-3),
        (1, 0.02, "lora_rank = 4", 5e-4),
    ],
)
def test_a_deeper_model_or_one_with_small_weights_is_fine_tuned_at_a_lower_rate(
    tmp_path, layers, size, settings, lr
):
    save_model(tmp_path, "llama", num_hidden_layers=layers, initializer_range=size)
    manifest, _ = build_from_base(tmp_path, settings)
    assert manifest.optimizer["lr"] == pytest.approx(lr)


def test_a_fine_tune_reports_the_loss_of_the_agreed_weights(tmp_path):
    save_model(tmp_path, "llama")
    run = build(tmp_path, 'name = "base"\ncontext = 32', swarm="token_cap = 32", optimizer="lr = 0.5")
    ahead, plain = opened(*run), opened(*run)
    assert compute(ahead) == compute(plain)

    guessed, agreed = compute(ahead, 2, look_ahead=True), compute(plain, 2)

    assert guessed.payload != agreed.payload
    assert guessed.loss == pytest.approx(agreed.loss)


@pytest.mark.parametrize("sizes", ["vocabulary = 256", "vocabulary = 300", "kv_heads = 2"])
def test_the_built_in_llama_exports_to_transformers_and_starts_new_runs(tmp_path, sizes):
    shape = f"{MINI_LLAMA}\n{sizes}"
    learner = opened(*build(tmp_path, shape))
    assert learner.manifest.parameters == learner.objective.model.shape.parameters
    train(learner, rounds=3)
    learner.export(tmp_path / "out")
    assert_same_logits(learner, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"))
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), " The é\n\t7 👩 <0x41> ."
    assert tokenizer.encode(text) == learner.objective.tokenizer.encode([text])[0].tolist()
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert opened(*build(tmp_path / "a", f'{shape}\nweights = "../out"')).checksum() == learner.checksum()
    as_transformers = opened(*build(tmp_path / "b", 'name = "../out"'))
    assert as_transformers.held_out_loss() == pytest.approx(learner.held_out_loss(), abs=1e-4)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_transformers_model_goes_through_the_swarm_and_back(tmp_path, kind):
    original = save_model(tmp_path, kind)
    run = build_from_base(tmp_path, "context = 32")
    (tmp_path / "base").rename(tmp_path / "gone")
    learner = opened(*run)
    before = learner.held_out_loss()
    assert_same_logits(learner, original)
    assert run[0].parameters == original.num_parameters(only_trainable=True)  # tied weights count once
    train(learner, rounds=3)
    assert learner.held_out_loss() < before
    learner.export(tmp_path / "out")
    assert_same_logits(learner, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"))


def test_greedy_text_is_what_transformers_writes_and_may_outrun_the_context(tmp_path):
    model = save_model(tmp_path, "mixtral")
    learner = opened(*build_from_base(tmp_path))
    written = model.generate(torch.tensor([list(b"The")]), max_new_tokens=12, do_sample=False)[0, 3:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    assert learner.generate("The", 12, temperature=0) == tokenizer.decode(written, skip_special_tokens=True)
    assert tokenizer.decode(list(b"a\xffb")) == "a\ufffdb"
    assert learner.generate("x" * 30, 40, seed=1) == learner.generate("x" * 30, 40, seed=1)
    assert learner.generate("x" * 30, 9, seed=1) != learner.generate("x" * 30, 9, seed=2)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_freezing_the_head_freezes_what_is_tied_to_it(tmp_path, kind):
    original = save_model(tmp_path, kind)
    learner = opened(*build_from_base(tmp_path, 'freeze = "lm_head"'))
    assert learner.manifest.parameters == original.num_parameters() - 256 * 32
    assert_same_logits(learner, original)


def test_from_scratch_needs_no_weights(tmp_path):
    save_model(tmp_path)
    (tmp_path / "base/model.safetensors").unlink()
    learner = opened(*build_from_base(tmp_path, "from_scratch = true"))
    assert learner.held_out_loss() == pytest.approx(math.log(256), abs=0.1)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_lora_trains_adapters_and_exports_them_both_merged_and_alone(tmp_path, kind):
    save_model(tmp_path, kind, torch.bfloat16)
    learner = opened(*build_from_base(tmp_path, "lora_rank = 4"))
    before = learner.held_out_loss()
    train(learner, rounds=4)
    assert all("lora_" in name for name in learner.weights)
    assert learner.held_out_loss() < before
    learner.export(tmp_path / "out")
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_same_logits(learner, load(tmp_path / "out"))
    base = load(tmp_path / "base", dtype=torch.float32)
    assert_same_logits(learner, peft.PeftModel.from_pretrained(base, tmp_path / "out/adapter"))


@pytest.mark.parametrize("model", [MINI_LLAMA, 'name = "base"', 'name = "base"\nlora_rank = 4'])
def test_mixed_precision_gives_nearly_the_same_loss(tmp_path, monkeypatch, model):
    save_model(tmp_path, "llama")
    run = build(tmp_path, model, swarm="token_cap = 64")
    exact = compute(opened(*run)).loss
    for module in ("compute.precision", "tasks.catalog"):
        monkeypatch.setattr(f"distro_swarm.train.{module}.has_bfloat16", lambda device: True)
    learner = opened(*run)
    assert exact != compute(learner).loss == pytest.approx(exact, abs=0.02)
    assert {weight.dtype for weight in learner.weights.values()} == {torch.float32}
    assert learner.generate("The", 3)


def test_pickled_weights_are_refused(tmp_path):
    torch.save(save_model(tmp_path).state_dict(), tmp_path / "base/pytorch_model.bin")
    (tmp_path / "base/model.safetensors").unlink()
    with pytest.raises(UserError, match="no safetensors weights"):
        build_from_base(tmp_path)


def test_a_model_that_brings_its_own_code_is_refused(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="needs code of its own"):
        build_from_base(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_an_encoder_is_refused(tmp_path):
    save_model(tmp_path, "bert")
    with pytest.raises(UserError, match="not a causal language model"):
        build_from_base(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [("context = 33", "at most 32 tokens"), ("lora_rank = 2\nlora_targets = 'q'", "LoRA cannot adapt")],
)
def test_settings_that_do_not_fit_the_model_are_named(tmp_path, settings, message):
    save_model(tmp_path)
    with pytest.raises(UserError, match=message):
        build_from_base(tmp_path, settings)


def with_config(run, **changes):
    manifest, blobs = run
    config = json.loads(blobs.read(TaskSpec.of(manifest).assets["config"]))
    manifest.task["assets"]["config"] = blob = blobs.put(json.dumps(config | changes).encode())
    return msgspec.structs.replace(manifest, assets=(*manifest.assets, blob)), blobs


def test_a_config_from_the_swarm_cannot_name_code_or_ask_for_terabytes(tmp_path):
    save_model(tmp_path)
    changes = {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "_attn_implementation": "absent_kernel"}
    config = opened(*with_config(build_from_base(tmp_path), **changes)).objective.model.config
    assert not hasattr(config, "auto_map")
    assert config._attn_implementation == "sdpa"
    for changes in ({"n_embd": 1 << 20}, {"n_layer": 10**6}, {"n_head": "four"}):
        with pytest.raises(FormatError):
            opened(*with_config(build_from_base(tmp_path), **changes))


def test_evaluating_on_a_file_scores_each_of_its_tokens_once(tmp_path):
    learner = opened(*build(tmp_path, data='path = "text.txt"\nheld_out = "text.txt"'))
    measured = learner.evaluate(data=tmp_path / "text.txt")
    assert measured.tokens == len(TEXT)
    assert measured == learner.evaluate()


def test_an_export_never_replaces_files_or_leaves_half_a_folder(tmp_path, monkeypatch):
    learner = opened(*build(tmp_path / "run"))
    with pytest.raises(UserError, match="not an empty folder"):
        learner.export(tmp_path / "run")

    def disk_full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Tokenizer, "save", disk_full)
    with pytest.raises(UserError, match="No space left"):
        learner.export(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
