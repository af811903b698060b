"""Loading from a Hugging Face folder or name. Only a run's author does this; peers ask the swarm."""

import json
import logging
from pathlib import Path
from typing import Any

import safetensors

from ...protocol.errors import UserError
from ..data.downloads import CUT_SHORT, check_download
from ..data.tokenizer import Tokenizer
from ..requirements import require

log = logging.getLogger(__name__)


def import_transformers(purpose: str) -> Any:
    require("transformers", purpose)
    import transformers

    transformers.logging.disable_progress_bar()  # its bars would tear the command's own display
    return transformers


def _check_files(name: str, *patterns: str) -> None:
    """transformers passes over some broken files, and for others names neither file nor cause."""
    for path in sorted(path for pattern in patterns for path in Path(name).glob(pattern)):
        check_download(path)
        try:
            if path.suffix == ".safetensors":
                safetensors.safe_open(path, "np")
            elif path.suffix == ".json":
                content = json.loads(path.read_bytes())
                for part in content["weight_map"].values() if path.name.endswith(".index.json") else ():
                    if not Path(name, part).exists():
                        raise UserError(f"{Path(name, part)} is missing.", "Finish the download.")
        except (safetensors.SafetensorError, ValueError, LookupError) as error:
            raise UserError(f"{path} is damaged: {first_line(error)}.", CUT_SHORT) from None


def load_config(name: str) -> Any:
    transformers = import_transformers("A Hugging Face model")
    _check_files(name, "config.json", "generation_config.json")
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
    is_whole = Path(name, "model.safetensors").exists()
    _check_files(name, *["model.safetensors"] if is_whole else ["model*.safetensors*"])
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
    if unused := sorted(report["unexpected_keys"]):
        log.warning(
            "Tensors of %r left out, as its model has no use for them: %d, such as %r.",
            name,
            len(unused),
            unused[0],
        )
    return model


def load_generation_config(name: str, config: Any) -> dict[str, Any]:
    settings = import_transformers("A Hugging Face model").GenerationConfig
    try:
        found = settings.from_pretrained(name)
    except OSError:  # older models keep these in their config
        found = settings.from_model_config(config)
    except ValueError as error:
        raise _refusal(name, error) from None
    return dict(json.loads(found.to_json_string()))


def load_tokenizer(name: str) -> Tokenizer:
    transformers = import_transformers("A Hugging Face tokenizer")
    _check_files(name, "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "*.jinja")
    if not Path(name, "tokenizer.json").exists():
        _check_files(name, "tokenizer.model", "vocab.json", "merges.txt")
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
    if isinstance(error, safetensors.SafetensorError):
        return UserError(
            f"The weights of {name} are damaged: {first_line(error)}.",
            f"Download them again: hf download --force-download {name}",
        )
    if "safetensors" in str(error) and isinstance(error, OSError):
        return UserError(
            f"{name} has no safetensors weights, and pickled ones can run code.",
            "If a download broke off, finish it. Else convert it with save_pretrained(), "
            "or set [model] from_scratch = true.",
        )
    return UserError(
        f"Cannot load the model {name}: {first_line(error)}",
        "Check the name or folder and the connection; for a gated model run `hf auth login`.",
    )
