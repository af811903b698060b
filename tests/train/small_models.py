"""Hugging Face models of a few thousand random weights, with the byte tokenizer."""

import torch
import transformers

from distro_swarm.train.data.tokenizer import Tokenizer

SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
ARCHITECTURES = {
    "gpt2": {},
    "llama": {"intermediate_size": 64, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "mixtral": {"intermediate_size": 16, "num_key_value_heads": 2, "num_local_experts": 4},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 8},
    "pegasus": {"decoder_layers": 1, "decoder_ffn_dim": 32},  # its positions are fixed parameters
}


def save_model(folder, kind="gpt2", dtype=torch.float32, **sizes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes, **ARCHITECTURES.get(kind, {}))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().to(dtype)
    model.save_pretrained(folder / "base")
    Tokenizer().save(folder / "base", 32)
    return model
