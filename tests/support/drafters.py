"""Tiny models with drafters whose drafts are accepted, as long as the drafter's KV is right.

A random drafter is always wrong, and so shows nothing. Each of these is a copy of its target that reads the
next token's embedding, which is its target one position on. Embeddings have unit size, so that no norm
changes them.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support import models

HIDDEN = models.COMMON["hidden_size"]


def eagle(directory):
    """The folders of a Llama and of its EAGLE head."""
    target, head = Path(directory) / "eagle-target", Path(directory) / "eagle-head"
    model = _with_unit_embeddings(models.random_model("llama", 0, num_hidden_layers=2))
    with models.new_folder(target) as folder:
        model.save_pretrained(folder)
        models.save_tokenizer(folder)
    weights = _under("model.layers.", target, "layers.") | {"fc.weight": _takes_the_embedding()}
    del weights["layers.0.input_layernorm.weight"]
    with models.new_folder(head) as folder:
        model.config.save_pretrained(folder)
        save_file(weights, folder / "model.safetensors")
    return target, head


def mtp(directory):
    """The folder of a Qwen3-Next with an MTP layer. That copies one layer, so the other is faint."""
    target = Path(directory) / "mtp"
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = _with_unit_embeddings(models.random_model("qwen3-next", 0, **layers))
    for name, weight in model.model.layers[0].named_parameters():
        if "out_proj" in name or "down_proj" in name:
            weight.data /= 100
    with models.new_folder(target) as folder:
        model.save_pretrained(folder)
        models.save_tokenizer(folder)
        file = folder / "model.safetensors"
        weights = load_file(file) | _under("model.layers.1.", folder, "mtp.layers.0.")
        weights["mtp.fc.weight"] = _takes_the_embedding()
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            # They scale by 1 + this.
            weights[f"mtp.{norm}.weight"] = torch.zeros(HIDDEN, dtype=torch.bfloat16)
        save_file({name: weight.clone() for name, weight in weights.items()}, file)
    return target


def _with_unit_embeddings(model):
    embeddings = model.get_input_embeddings().weight
    embeddings.data = embeddings.data.sign()
    return model


def _under(prefix, folder, new_prefix):
    weights = load_file(folder / "model.safetensors")
    return {name.replace(prefix, new_prefix): weights[name] for name in weights if name.startswith(prefix)}


def _takes_the_embedding():
    """The projection of [embedding, hidden state] that keeps the first."""
    return torch.eye(HIDDEN, 2 * HIDDEN, dtype=torch.bfloat16)
