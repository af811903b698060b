"""Loading from a Hugging Face folder or name. Only a run's author does this; peers ask the swarm."""

from pathlib import Path
from typing import Any

from ...protocol.errors import UserError
from ..data.tokenizer import Tokenizer
from ..extras import require


def import_transformers(purpose: str) -> Any:
    require("transformers", purpose)
    import transformers

    transformers.logging.disable_progress_bar()  # its bars would tear the command's own display
    return transformers


def load_config(name: str) -> Any:
    transformers = import_transformers("A Hugging Face model")
    if Path(name).exists() and not Path(name, "config.json").is_file():
        raise UserError(
            f"{name} is not a transformers model folder: it has no config.json.",
            "Name the folder that holds it. To go on from a UNet or your own task, use [model] weights.",
        )
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise _refusal(name, error) from None
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f"{name} is a {config.model_type} model, not a causal language model.", "Choose another."
        )
    if getattr(config, "quantization_config", None):
        raise UserError(
            f"{name} is quantized, so it cannot be trained here.", "Use its full-precision version."
        )
    return config


def load_model(name: str, config: Any) -> Any:
    transformers = import_transformers("A Hugging Face model")
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, config=config, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:
        raise _refusal(name, error) from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{name} has no weights for {missing[0]}, which would start at random.",
            "Use a complete causal language model, or set [model] from_scratch = true.",
        )
    return model


def load_tokenizer(name: str) -> Tokenizer:
    transformers = import_transformers("A Hugging Face tokenizer")
    remedy = "Name a model that has a tokenizer.json and an end-of-text token as [model] tokenizer."
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"Cannot load a tokenizer from {name}: {first_line(error)}", remedy) from None
    # Without tokenizer files, transformers makes an empty one of the model's kind.
    if not hasattr(loaded, "backend_tokenizer") or loaded.eos_token_id is None or not loaded.tokenize("a"):
        raise UserError(f"{name} has no usable tokenizer.", remedy)
    return Tokenizer.from_transformers(loaded)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def _refusal(name: str, error: Exception) -> UserError:
    """transformers passes on the errors of the hub client, of JSON and of safetensors as they are."""
    if "trust_remote_code" in str(error):
        return UserError(
            f"{name} needs code of its own, which a swarm never runs.",
            "Choose a model that transformers includes, or install yours as a task (docs/own-task.md).",
        )
    if "safetensors" in str(error) and isinstance(error, OSError):
        return UserError(
            f"{name} has no safetensors weights, and pickled ones can run code.",
            "Convert it with save_pretrained(), or set [model] from_scratch = true.",
        )
    return UserError(
        f"Cannot load the model {name}: {first_line(error)}",
        "Check the name or folder and the connection; for a gated model run `hf auth login`.",
    )
