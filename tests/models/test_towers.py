"""Tests where a vision tower comes from. The GGUF files were written by llama.cpp's converter."""

import hashlib
import json
import os
import shutil

import gguf
import numpy as np
import pytest

from tests.support.judge import ON_DISK
from tests.support.weights import gguf_files
from tests.support.weights.hub import Hub, find
from tests.support.weights.vision_model import FIXTURES, Judge, picture, user
from warmstate import Engine, RequestError, WarmstateError
from warmstate.api.options import EngineOptions
from warmstate.core import memory_estimate
from warmstate.core.backend_choice import find_model
from warmstate.models.hub.projectors import rank_projectors
from warmstate.models.layers.vision import VisionConfig
from warmstate.models.vision_tower import find_tower

MODEL, PROJECTOR = FIXTURES / "gguf/m-BF16.gguf", FIXTURES / "gguf/mmproj-BF16.gguf"
OTHER_MODELS = FIXTURES.parent / "gguf"
OPTIONS = {"kv_dtype": "float32", "cache_memory": "16MiB", "max_model_len": 4096}
GREEDY = {"max_tokens": 4, "temperature": 0, "logprobs": 10, "enable_thinking": False, "ignore_eos": True}
PARTS = [picture(260, 270), "def", picture(50, 30)]


def ask(model, **options):
    with Engine(model, **OPTIONS | options) as engine:
        return engine.chat([user(*PARTS)], **GREEDY)


@pytest.fixture(scope="module")
def judge():
    return Judge(FIXTURES / "model")


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_an_mmproj_beside_the_model_matches_transformers(judge, backend):
    assert judge.gap(PARTS, ask(MODEL, backend=backend, device="cpu")) < 1e-3


def test_another_tower_misses_on_images_and_hits_on_text(judge, tmp_path):
    text = list(range(2, 100))
    with Engine(MODEL, **OPTIONS, cache_dir=tmp_path, images="reject") as engine:
        engine.generate(text, max_tokens=1, **ON_DISK)
    ask(MODEL, cache_dir=tmp_path)
    assert ask(MODEL, cache_dir=tmp_path).cached_tokens > 2000
    with Engine(MODEL, **OPTIONS, cache_dir=tmp_path, mmproj=FIXTURES / "gguf/mmproj-Q8_0.gguf") as engine:
        rounded = engine.chat([user(*PARTS)], **GREEDY)
        assert engine.generate(text, max_tokens=1).cache.tier == "disk"
    assert rounded.cached_tokens < 8 and judge.gap(PARTS, rounded) < 0.1


def test_a_tower_inside_the_models_file_as_ollama_keeps_it(judge, tmp_path):
    metadata, tensors = gguf_files.read(MODEL)
    settings, tower = gguf_files.read(PROJECTOR)
    metadata |= {key.replace("clip.", "qwen35."): settings[key] for key in settings if ".vision." in key}
    frames = [tower.pop(f"v.patch_embd.weight{end}")[0] for end in ("", ".1")]
    tower["v.patch_embed.weight"] = (np.stack(frames, 2).reshape(96, 2, 4, 4), gguf.GGMLQuantizationType.F32)
    names = {
        "patch_embd": "patch_embed",
        "position_embd": "pos_embed",
        "post_ln": "merger.norm",
        ".ln": ".norm",
    }
    names |= {"mm.0": "v.merger.linear_fc1", "mm.2": "v.merger.linear_fc2"}
    names |= {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    for name, (data, kind) in tower.items():
        for theirs, ollamas in names.items():
            name = name.replace(theirs, ollamas)
        parts = "qkv" if "qkv" in name else ["qkv"]
        for part, rows in zip(parts, np.split(data, len(parts)), strict=True):
            tensors[name.replace("qkv", part)] = (rows, kind)
    assert judge.gap(PARTS, ask(gguf_files.write(tmp_path / "blob", metadata, tensors))) < 1e-3


def test_ollamas_projector_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    manifest = tmp_path / "manifests/registry.ollama.ai/library/m/latest"
    manifest.parent.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    layers = []
    for kind, path in {"model": MODEL, "projector": PROJECTOR}.items():
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        blob = shutil.copy(path, tmp_path / f"blobs/sha256-{digest}")
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    manifest.write_text(json.dumps({"layers": layers}))
    assert find_tower(find_model("ollama:m"), None, 4096).path == blob


def test_a_download_brings_the_best_projector_or_the_processors_config(tmp_path):
    with Hub() as hub:
        hub.push("o/gguf", {path.name: path.read_bytes() for path in MODEL.parent.iterdir()})
        hub.push("o/folder", {path.name: path.read_bytes() for path in (FIXTURES / "model").iterdir()})
        kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        paths = find(kept | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}, "o/gguf:BF16", "o/folder")
    assert [name for name in hub.downloads if name.endswith(".gguf")] == [MODEL.name, PROJECTOR.name]
    for path in paths:
        assert find_tower(find_model(path), None, 4096).config.image_std == pytest.approx([0.5, 0.3, 0.4])


def test_a_projector_that_is_named_after_another_model_is_not_taken():
    models = ["Qwen3.5-27B-UD-Q4_K_XL.gguf", "Qwen3.8-27B-Q8_0.gguf"]
    own = ["mmproj-Qwen3.8-27B-BF16.gguf", "Qwen3.8-27B.mmproj-Q8_0.gguf"]
    names = [*models, *own, "mmproj-model-f16.gguf"]
    assert rank_projectors(names, models[0]) == ["mmproj-model-f16.gguf"]
    assert rank_projectors(names, models[1]) == [*own, "mmproj-model-f16.gguf"]
    assert rank_projectors(["model.gguf", own[0]], "model.gguf") == own[:1]


def test_a_tower_that_is_no_use_is_left_out_unless_it_was_named(tmp_path, caplog):
    model = shutil.copy(MODEL, tmp_path)
    other_kind = gguf_files.changed(
        PROJECTOR, tmp_path / "mmproj-a.gguf", **{"clip.projector_type": "gemma3"}
    )
    (cut := tmp_path / "mmproj-b.gguf").write_bytes(PROJECTOR.read_bytes()[:-999])
    with pytest.raises(RequestError, match="no vision tower"):
        ask(model)
    assert caplog.text.count("is left out") == 2
    for name, mmproj, cause in [
        (model, other_kind, "gemma3"),
        (model, cut, "truncated"),
        (model, tmp_path / "absent", "no such file"),
        (model, MODEL, "holds no vision tower"),
        (OTHER_MODELS / "llama-F16.gguf", PROJECTOR, "Qwen3.5 family"),
    ]:
        with pytest.raises(WarmstateError, match=f"--mmproj.*{cause}"):
            ask(name, mmproj=mmproj)


def test_a_model_that_fits_only_without_its_tower_still_runs(monkeypatch, caplog):
    model = find_model(MODEL)

    def fit(**options):
        return memory_estimate.check_fit(model, EngineOptions(**options), threads=1)

    whole, blind = fit(), fit(images="reject")
    assert whole.tower and blind.tower is None and whole.weight_bytes > blind.weight_bytes
    monkeypatch.setattr(memory_estimate, "available_memory", lambda: blind.working_bytes + (64 << 20))
    assert fit().tower is None and "tower is left out" in caplog.text
    with pytest.raises(WarmstateError, match="does not fit"):
        fit(mmproj=PROJECTOR)


def test_the_options_for_images():
    assert 100 < ask(MODEL, image_max_tokens=64).prompt_tokens < 200
    assert ask(MODEL, images="placeholder").prompt_tokens < 200
    with pytest.raises(RequestError, match="--images placeholder"):
        ask(MODEL, images="reject")


@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "Qwen3.5-35B-A3B", "Qwen3.8-27B", "Qwen3.8-Flash-Next"])
def test_the_published_configs_are_read(shared, name):
    published = json.loads((shared / f"data/configs/{name}.config.json").read_text())
    config = VisionConfig.parse(published["vision_config"])
    assert config.head_dim in (64, 72) and config.out_hidden_size == published["text_config"]["hidden_size"]
