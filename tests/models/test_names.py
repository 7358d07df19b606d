"""These tests find models as people name them: on the hub, in Ollama's store and in folders."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.models import TEMPLATES
from tests.support.scripts.golden import FIXTURES
from tests.support.servers import Server, cached, run_cli
from tests.support.weights import gguf_files
from tests.support.weights.hub import Hub, find
from warmstate.core.backend_choice import find_model
from warmstate.errors import ModelError
from warmstate.models.hub.choices import choose_gguf_files, gguf_choices
from warmstate.models.hub.download import HubName, parse_hub_name

GGUF = (FIXTURES / "gguf/dense-F16.gguf").read_bytes()
FOLDER = {path.name: path.read_bytes() for path in (FIXTURES / "models/qwen3_5").iterdir()}
HELLO = [{"role": "user", "content": "Hello there"}]


@pytest.mark.parametrize(
    ("text", "revision", "choice"),
    [
        ("o/m.5-GGUF", None, None),
        ("hf.co/o/m.5-GGUF:Q4_K_M", None, "Q4_K_M"),
        ("hf.co/o/m.5-GGUF:latest", None, None),
        ("huggingface.co/o/m.5-GGUF/", None, None),
        ("https://huggingface.co/o/m.5-GGUF/tree/main", "main", None),
        ("https://huggingface.co/o/m.5-GGUF/tree/v2/Q8_0", "v2", "Q8_0"),
        ("https://huggingface.co/o/m.5-GGUF/blob/main/config.json", "main", None),
        ("https://huggingface.co/o/m.5-GGUF/blob/refs%2Fpr%2F3/a%20b/m.gguf", "refs/pr/3", "a b/m.gguf"),
        ("https://huggingface.co/o/m.5-GGUF/resolve/main/m-Q8_0.gguf?download=true", "main", "m-Q8_0.gguf"),
        ("https://huggingface.co/o/m.5-GGUF?show_file_info=m-Q8_0.gguf#files", None, "m-Q8_0.gguf"),
        ("hf://o/m.5-GGUF@v2/m.gguf", "v2", "m.gguf"),
        ("o/m.5-GGUF:m-UD-Q4_K_XL.gguf", None, "m-UD-Q4_K_XL.gguf"),
        ("o/m.5-GGUF/m.gguf", None, "m.gguf"),
        ("o/m.5-GGUF@refs/pr/3:Q8_0", "refs/pr/3", "Q8_0"),
        ("o/m.5-GGUF:Q8_0@team/v2", "team/v2", "Q8_0"),
        ("o/m.5-GGUF@team/v2", "team/v2", None),
    ],
)
def test_hub_names(text, revision, choice):
    assert parse_hub_name(text) == HubName("o/m.5-GGUF", revision, choice)


@pytest.mark.parametrize("text", ["m", "models/m.gguf", "/a/b", "./a/b", "a/b/c", "https://example.com/o/m"])
def test_what_is_no_hub_name(text):
    assert parse_hub_name(text) is None


def test_a_quantisation_name_picks_its_files_and_never_a_projector_or_an_mtp_head():
    parts = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    others = [
        "README.md",
        "mmproj-F16.gguf",
        "mtp-Q8_0.gguf",
        "MTP/m-F16.gguf",
        "m-mtp-Q5_0.gguf",
        "m-imatrix.gguf",
    ]
    names = [
        *others,
        "m-BF16.gguf",
        "m-F16.gguf",
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "m-IQ2_S-imat.gguf",
        *parts,
    ]
    assert sorted(gguf_choices(names)) == ["BF16", "F16", "IQ2_S", "Q4_K_M", "Q8_0", "UD-Q4_K_M"]
    for wanted, files in {
        "f16": ["m-F16.gguf"],
        "Q4_K_M": ["m-Q4_K_M.gguf"],
        "UD-Q4_K_M": ["m-UD-Q4_K_M.gguf"],
        "IQ2_S": ["m-IQ2_S-imat.gguf"],
        "Q8_0": parts,
        "default": ["m-Q4_K_M.gguf"],
        "m-Q8_0-00002-of-00002.gguf": parts,
    }.items():
        assert choose_gguf_files(names, "r", wanted) == files
    for wanted in ("Q4_K", "Q5_0"):
        with pytest.raises(ModelError, match=f"no {wanted} GGUF file; it has: .*m-Q4_K_M.gguf"):
            choose_gguf_files(names, "r", wanted)
    assert choose_gguf_files(["mmproj-F16.gguf", "m-mxfp4.gguf"], "r", "default") == ["m-mxfp4.gguf"]
    assert choose_gguf_files(["m-MTP-Q8_0.gguf"], "r", "Q8_0") == ["m-MTP-Q8_0.gguf"]


def test_a_folder_of_gguf_files(tmp_path):
    for name in ("a-F16.gguf", "mmproj-F16.gguf", "mtp-a-F16.gguf"):
        (tmp_path / name).write_bytes(GGUF)
    (tmp_path / "config.json").write_text("{}")
    assert find_model(tmp_path).path.name == "a-F16.gguf"
    (tmp_path / "a-Q8_0.gguf").write_bytes(GGUF)
    with pytest.raises(ModelError, match="It has: F16, Q8_0$"):
        find_model(tmp_path)
    assert find_model(f"{tmp_path}:q8_0").path.name == "a-Q8_0.gguf"
    (tmp_path / "other-Q8_0.gguf").write_bytes(GGUF)
    with pytest.raises(ModelError, match="a-Q8_0.gguf, other-Q8_0.gguf"):
        find_model(f"{tmp_path}:Q8_0")


@pytest.fixture
def hub():
    with Hub() as running:
        split = {f"BF16/{path.name}": path.read_bytes() for path in FIXTURES.glob("gguf/moe-BF16-*")}
        others = {"config.json": FOLDER["config.json"], "mmproj-F16.gguf": b"", "m-Q8_0.gguf": 900 << 30}
        running.push("o/gguf", {"m-F16.gguf": GGUF, **split, **others})
        running.push("o/folder", FOLDER | {"onnx/config.json": b"{}", "consolidated.safetensors": b"?"})
        yield running


@pytest.fixture
def environment(hub, tmp_path):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return kept | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}


@pytest.mark.slow
def test_a_pasted_link_is_served_and_starts_again_without_the_hub(hub, environment, tmp_path):
    responses = []
    for _ in range(2):
        with Server("hf.co/o/gguf:BF16", "--cache-dir", tmp_path / "disk", env=environment) as server:
            responses.append(
                server.chat(
                    [{"role": "user", "content": "Hello there " * 20}], cache_control={"type": "ephemeral"}
                )
            )
        hub.__exit__()
    assert responses[1]["warmstate"]["tier"] == "disk" and responses[1]["choices"] == responses[0]["choices"]
    assert sorted(hub.downloads) == [f"BF16/moe-BF16-0000{n}-of-00002.gguf" for n in (1, 2)]


def test_only_what_is_needed_is_downloaded_from_the_revision_named(hub, environment):
    other = hub.push("o/gguf", {"new-F16.gguf": GGUF + b"\0"}, "v2")
    folder, linked, branch, commit = find(
        environment,
        "o/folder",
        f"{hub.url}/o/gguf/blob/main/m-F16.gguf",
        "o/gguf@v2:F16",
        f"o/gguf:F16@{other}",
    )
    assert sorted(os.listdir(folder)) == sorted(FOLDER) and linked.endswith("/m-F16.gguf")
    assert branch == commit and branch.endswith(f"{other}/new-F16.gguf")
    assert sorted(hub.downloads) == sorted([*FOLDER, "m-F16.gguf", "new-F16.gguf"])


def test_what_cannot_be_had_says_what_to_do_before_any_weights_come(hub, environment):
    hub.push("o/gated", {"m-F16.gguf": GGUF})
    hub.gated.add("o/gated")
    hub.push("o/huge", FOLDER | {"model.safetensors": 4 << 40})
    hub.push("o/jamba", FOLDER | {"config.json": b'{"model_type": "jamba"}'})
    expected = {
        "o/gguf": "as in o/gguf:BF16. It has: BF16, F16, Q8_0",
        "o/gguf:Q9": "has no Q9 GGUF file",
        "o/gguf:Q8_0": "it needs 900 GiB for its weights",
        "o/gguf:m-Q8_0.gguf": "These would fit: BF16 (",
        "o/gguf@v9:F16": "has no revision v9",
        "o/gated:F16": "hf auth login",
        "o/missing": "nor a repository on the hub",
        "o/huge": "it needs 3 TiB for its weights",
        "o/jamba": "'jamba' is not supported",
    }
    for line, cause in zip(find(environment, *expected), expected.values(), strict=True):
        assert cause in line
    assert not [name for name in hub.downloads if name.endswith((".gguf", ".safetensors"))]
    assert find(environment, "o/gated:F16", HF_TOKEN="hf_right")[0].endswith("/m-F16.gguf")


@pytest.mark.slow
def test_a_mirror_that_lists_only_names_serves_and_sizes_are_still_checked(hub, environment):
    hub.lists_only_names = True
    hub.unavailable.add("BF16/moe-BF16-00002-of-00002.gguf")
    names = ["o/folder", "o/gguf:F16", "o/gguf:Q8_0", "o/gguf:BF16"]
    folder, file, too_large, in_part = find(environment, *names)
    assert sorted(os.listdir(folder)) == sorted(FOLDER) and file.endswith("/m-F16.gguf")
    assert "it needs 900 GiB for its weights" in too_large and "cannot be downloaded" in in_part
    assert sorted(hub.downloads) == sorted([*FOLDER, "m-F16.gguf"])
    hub.__exit__()
    assert find(environment, *names[:2]) == [folder, file]


@pytest.mark.slow
def test_weights_that_did_not_come_are_an_error_and_come_at_the_next_start(hub, environment):
    hub.unavailable.add("model.safetensors")
    assert "cannot be downloaded" in find(environment, "o/folder")[0]
    hub.unavailable.clear()
    assert sorted(os.listdir(find(environment, "o/folder")[0])) == sorted(FOLDER)


def test_a_download_that_the_disk_cannot_hold_is_refused(hub, environment, tmp_path):
    hub.push("o/gguf", {"m-F16.gguf": GGUF, "m-Q8_0.gguf": 2 * shutil.disk_usage(tmp_path).total})
    result = run_cli("serve", "o/gguf:Q8_0", "--no-memory-check", "--port", 0, env=environment)
    assert (
        "does not fit the disk" in result.stderr and "would fit: F16" in result.stderr and not hub.downloads
    )


def test_weights_that_a_new_commit_leaves_alone_need_no_approval_and_no_download(hub, environment):
    find(environment, "o/gguf:F16")
    commit = hub.push("o/gguf", {"m-F16.gguf": GGUF, "README.md": b"new"})
    program = "from warmstate.models.hub.locate import locate; print(locate('o/gguf:F16', approve=exit).path)"
    path = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert commit in path and hub.downloads == ["m-F16.gguf"]


def test_downloads_start_offline_whatever_was_typed_since(hub, environment):
    names = ["o/gguf:F16", "o/folder"]
    paths = find(environment, *names)
    # Later commands fetch only a part of these new commits.
    hub.push("o/gguf", {"m-F16.gguf": GGUF + b"\0", "m-Q4_0.gguf": GGUF})
    hub.push("o/folder", FOLDER | {"model.safetensors": 4 << 40})
    find(environment, "o/gguf", "o/gguf:Q9", "o/gguf:Q4_0", "o/folder")
    assert find(environment, *names, HF_HUB_OFFLINE="1") == paths
    hub.__exit__()
    *again, missing = find(environment, *names, "o/gguf:Q8_0")
    assert again == paths and "Downloaded earlier: o/gguf:Q4_0, o/gguf:F16" in missing


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    """Returns a function that adds a manifest with these layers to an empty store."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()

    def pull(name, **contents):
        layers = []
        for kind, content in contents.items():
            digest = hashlib.sha256(content).hexdigest()
            (tmp_path / f"blobs/sha256-{digest}").write_bytes(content)
            layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        (tmp_path / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "manifests" / name).write_text(json.dumps({"schemaVersion": 2, "layers": layers}))

    return pull


@pytest.mark.slow
def test_ollamas_model_says_how_to_give_a_template_and_then_chats(ollama, tmp_path):
    file = gguf_files.as_ollama_writes_it(FIXTURES / "gguf/qwen3_5-BF16.gguf", tmp_path / "file")
    layers = {"template": b"{{ .Prompt }}", "params": b'{"top_k": 7, "stop": ["x"]}'}
    ollama("registry.ollama.ai/library/qwen3.5/latest", model=file.read_bytes(), **layers)
    with Server("ollama:qwen3.5") as server:
        refusal = server.http.post("/v1/chat/completions", json={"messages": HELLO})
        assert refusal.status_code == 400 and "--chat-template" in refusal.text
        assert server.complete("Hello")["usage"]["completion_tokens"]
        assert "--chat-template" in server.log and "top_k 7, from Ollama's parameters" in server.log
    with Server("ollama:qwen3.5:latest", "--chat-template", TEMPLATES / "xml_calls.jinja") as server:
        first, second = server.chat(HELLO), server.chat(HELLO)
    assert cached(second) == first["usage"]["prompt_tokens"] - 1 and first["choices"] == second["choices"]


def test_ollamas_names(ollama):
    with pytest.raises(ModelError, match="OLLAMA_MODELS"):
        find_model("ollama:m")
    for name in (
        "registry.ollama.ai/library/m/4b",
        "registry.ollama.ai/user/m/latest",
        "hf.co/O/M-GGUF/Q8_0",
    ):
        ollama(name, model=GGUF)
    ollama("registry.ollama.ai/library/m/tuned", model=GGUF, adapter=b"?")
    ollama("registry.ollama.ai/library/m/cloud")
    for name in ("m:4B", "user/m", "hf.co/o/m-gguf:Q8_0"):
        assert find_model(f"ollama:{name}").path.read_bytes() == GGUF
    for name, cause in {
        "ollama:m": "ollama pull m`. It has: hf.co/O/M-GGUF:Q8_0, m:4b, m:cloud, m:tuned, user/m:latest",
        "ollama:m:tuned": "adapter",
        "ollama:m:cloud": "no GGUF file",
        "m:4b": "write ollama:m:4b",
    }.items():
        with pytest.raises(ModelError, match=cause):
            find_model(name)


def test_ollamas_newer_store_and_its_lists_of_manifests(ollama, tmp_path):
    def listed(runner, **layers):
        ollama("h/n/m/t", **layers)
        digest = hashlib.sha256(runner.encode()).hexdigest()
        (tmp_path / "manifests/h/n/m/t").rename(tmp_path / f"blobs/sha256-{digest}")
        return {"runner": runner, "digest": f"sha256:{digest}"}

    mlx, older = listed("mlx", tensor=b"?"), listed("ggml", model=GGUF, params=b'{"top_k": 1}')
    newer = listed("llamacpp", model=GGUF, params=b'{"top_k": 2, "repeat_penalty": 1.1}')
    not_pulled = {"runner": "llamacpp", "digest": "sha256:0"}
    folder = tmp_path / "manifests-v2/ollama.com/library/m"
    folder.mkdir(parents=True)
    for tag, entries in {
        "latest": [mlx, older, newer],
        "old": [not_pulled, mlx, older],
        "mlx": [mlx],
    }.items():
        (folder / tag).write_text(json.dumps({"schemaVersion": 2, "manifests": entries}))
    shutil.copy(tmp_path / "blobs" / older["digest"].replace(":", "-"), folder / "plain")
    ollama("registry.ollama.ai/library/m/latest", model=b"what an older Ollama pulled")
    for name in ("m", "library/m", "ollama.com/library/m", "registry.ollama.ai/library/m:latest"):
        assert find_model(f"ollama:{name}").sampling == {"top_k": 2, "repetition_penalty": 1.1}
    assert [find_model(f"ollama:m:{tag}").sampling for tag in ("old", "plain")] == [{"top_k": 1}] * 2
    for name, cause in {"m:mlx": "no GGUF file", "x": "It has: m:latest, m:mlx, m:old, m:plain$"}.items():
        with pytest.raises(ModelError, match=cause):
            find_model(f"ollama:{name}")


@pytest.mark.parametrize(
    "drafter",
    [
        "eagle3-m",
        "dflash-m",
        "dspark-m",
        "m-EAGLE3",
        "m.DFlash",
        "draft/m",
        "m-draft",
        "m-it-assistant",
        "m-eagle",
    ],
)
def test_a_quantisation_never_picks_a_drafter(drafter):
    names = [f"{drafter}-Q8_0.gguf", f"{drafter}-BF16.gguf", "a-model-with-a-long-name-Q8_0.gguf"]
    assert gguf_choices(names) == {"Q8_0": names[2:]}
    with pytest.raises(ModelError, match="no BF16 GGUF file"):
        choose_gguf_files(names, "r", "BF16")
    assert choose_gguf_files(names, "r", names[0]) == names[:1]
