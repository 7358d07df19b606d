"""These helpers make models that embed or rerank, and compute their results with transformers."""

import json
import shutil
from functools import cache

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.weights import gguf_files
from warmstate.models.hub.locate import locate

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
RERANK_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def declare_pooling(folder, *modules, **settings):
    names = enumerate(("Transformer", "Pooling", *modules))
    listed = [{"path": f"{n}_{name}", "type": f"sentence_transformers.models.{name}"} for n, name in names]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(settings))
    return folder


def decoder_embedder(source, folder):
    """Lays a chat model out as Qwen3-Embedding is: with no prefix on its names, and no output matrix."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    kept = {name.removeprefix("model."): each for name, each in tensors.items() if "lm_head" not in name}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return declare_pooling(folder, "Normalize", pooling_mode_lasttoken=True, pooling_mode_cls_token=False)


def random_encoder(kind, model_type, folder, **settings):
    """The model has MiniLM's tokenizer, and no weight keeps a neutral value."""
    settings = SIZES | {"vocab_size": 30522, "max_position_embeddings": 130} | settings
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(locate(MINILM).path / name, folder)
    return folder


def encoder_as_gguf(folder, path, **changes):
    """Writes what llama.cpp's converter would, with that converter's own table of names."""
    config = transformers.AutoConfig.from_pretrained(folder)
    is_nomic = config.model_type == "nomic_bert"
    architecture = gguf.MODEL_ARCH.NOMIC_BERT if is_nomic else gguf.MODEL_ARCH.BERT
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("bert.").replace("classifier", "classifier.out_proj")
        if ours := names.get_name(name.replace("pooler.dense", "classifier.dense"), (".weight", ".bias")):
            tensors[ours] = values.numpy(), None
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_epsilon": config.layer_norm_eps,
        "attention.causal": False,
        "pooling_type": 1,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]) if is_nomic else None,
    }
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    pieces = sorted(vocabulary, key=vocabulary.get)
    special = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"}
    own = gguf.MODEL_ARCH_NAMES[architecture]
    metadata = {f"{own}.{key}": value for key, value in settings.items()} | {
        "general.architecture": own,
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.token_type_count": 2,
        "tokenizer.ggml.token_type": [3 if each in special else 1 for each in pieces],
        "tokenizer.ggml.tokens": [
            each if each in special else each[2:] if each.startswith("##") else f"\u2581{each}"
            for each in pieces
        ],
    }
    tensors = {name: each for name, each in tensors.items() if changes.pop(name, True)}
    return gguf_files.write(path, metadata | changes, tensors)


@cache
def _judge(kind, folder):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer, kind.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def judged_embedding(folder, text, pooling, **truncation):
    tokenizer, model = _judge(transformers.AutoModel, folder)
    states = model(tokenizer(text, return_tensors="pt", **truncation).input_ids).last_hidden_state[0]
    pooled = {"mean": states.mean(0), "cls": states[0], "last": states[-1]}[pooling]
    return torch.nn.functional.normalize(pooled, dim=0).numpy()


@torch.no_grad()
def judged_logit(folder, query, document, **options):
    tokenizer, model = _judge(transformers.AutoModelForSequenceClassification, folder)
    has_types = model.config.type_vocab_size > 1
    inputs = tokenizer(query, document, return_tensors="pt", return_token_type_ids=has_types, **options)
    return model(**inputs).logits.item()


@torch.no_grad()
def judged_chance_of_yes(folder, instruction, query, document):
    tokenizer, model = _judge(transformers.AutoModelForCausalLM, folder)
    tokens = tokenizer(RERANK_PROMPT.format(instruction, query, document), return_tensors="pt").input_ids
    return model(tokens).logits[0, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0].item()
