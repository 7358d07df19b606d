"""This grafted hybrid speaks English, for tests that need real replies.

It is SmolLM2's trained layers in Granite 4 H's architecture, with an untrained Mamba2 layer after every
third. The grafts are too faint to spoil the text, yet remember 20 to 2,000 tokens, so a wrong state shows
in the log-probabilities. It is no trained hybrid.
"""

import math
import shutil

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM

GRAFT_EVERY = 3
GRAFT_GAIN = 0.5


def make_config(source, kinds: list[str]):
    shared = [
        *("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
        *("rms_norm_eps", "rope_parameters", "max_position_embeddings", "tie_word_embeddings"),
        *("bos_token_id", "eos_token_id"),
    ]
    return AutoConfig.for_model(
        "granitemoehybrid",
        **{name: getattr(source, name) for name in shared},
        num_hidden_layers=len(kinds),
        layer_types=kinds,
        position_embedding_type="rope",
        attention_multiplier=source.head_dim**-0.5,
        shared_intermediate_size=source.intermediate_size,
        num_local_experts=0,
        num_experts_per_tok=0,
        mamba_n_heads=2 * source.hidden_size // 64,
        mamba_d_state=128,
    )


def copy_layer(layer, trained) -> None:
    for name in ("self_attn", "input_layernorm", "post_attention_layernorm"):
        getattr(layer, name).load_state_dict(getattr(trained, name).state_dict())
    mlp = trained.mlp
    layer.shared_mlp.input_linear.weight.copy_(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
    layer.shared_mlp.output_linear.weight.copy_(mlp.down_proj.weight)


def graft_layer(layer) -> None:
    for weight in layer.parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    scan = layer.mamba
    scan.A_log.copy_(-torch.linspace(math.log(20), math.log(2000), len(scan.A_log)))
    scan.dt_bias.fill_(0.5)
    scan.out_proj.weight.mul_(GRAFT_GAIN)
    layer.shared_mlp.output_linear.weight.mul_(GRAFT_GAIN / 10)


@torch.no_grad()
def make_talking_hybrid(hub_id, out):
    source = AutoModelForCausalLM.from_pretrained(hub_id)
    plan = []
    for number, trained in enumerate(source.model.layers, 1):
        plan += [trained, None] if number % GRAFT_EVERY == 0 else [trained]
    kinds = ["linear_attention" if trained is None else "full_attention" for trained in plan]

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(make_config(source.config, kinds))
    for layer, trained in zip(model.model.layers, plan, strict=True):
        if trained is None:
            graft_layer(layer)
        else:
            copy_layer(layer, trained)
    model.model.embed_tokens.load_state_dict(source.model.embed_tokens.state_dict())
    model.model.norm.load_state_dict(source.model.norm.state_dict())
    model.to(torch.bfloat16).save_pretrained(out)
    for name in ("tokenizer.json", "tokenizer_config.json"):  # transformers saves another pre-tokenizer.
        shutil.copyfile(hf_hub_download(hub_id, name), out / name)
