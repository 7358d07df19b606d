"""A real server embeds and reranks, and transformers judges the results."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import pytest
import transformers

from tests.support import FIXTURES
from tests.support.servers import Server, cached, words
from tests.support.weights import gguf_files
from tests.support.weights import pooling_models as made
from tests.support.weights.pooling_models import MARCO, MINILM
from warmstate.models.hub.locate import locate

TEXTS = [
    "How many people live in Berlin?",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "New York City is famous for the Metropolitan Museum of Art.",
    "Café naïve — 北京 👩‍🔬 unaffable\t[SEP] ÀB",
    "",
    words(300, seed=1),
]
QUERY, *DOCUMENTS = [*TEXTS[:3], "Berlin is well known for its museums.", words(200, seed=2)]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def paths(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("pooling")
    encoder, classifier = transformers.AutoModel, transformers.AutoModelForSequenceClassification
    paths = {"minilm": locate(MINILM).path, "marco": locate(MARCO).path, "chat": model("qwen3")}
    paths["minilm-gguf"] = made.encoder_as_gguf(paths["minilm"], root / "minilm.gguf")
    paths["cls"] = made.random_encoder(encoder, "roberta", root / "cls", type_vocab_size=1)
    made.declare_pooling(paths["cls"], pooling_mode="cls")
    paths["xlm"] = made.random_encoder(
        classifier, "xlm-roberta", root / "xlm", type_vocab_size=1, num_labels=1
    )
    paths["nomic"] = made.random_encoder(encoder, "nomic_bert", root / "nomic")
    paths["nomic-gguf"] = made.encoder_as_gguf(paths["nomic"], root / "nomic.gguf")
    paths["decoder"] = made.decoder_embedder(model("qwen3"), root / "decoder")
    paths["hybrid"] = made.decoder_embedder(model("tiny"), root / "hybrid")
    paths["yes-no"] = shutil.copytree(model("qwen3"), root / "Qwen3-Reranker-tiny")
    source = FIXTURES / "gguf/qwen3-BF16.gguf"
    paths["decoder-gguf"] = gguf_files.changed(source, root / "last.gguf", **{"qwen3.pooling_type": 3})
    metadata, tensors = gguf_files.read(source)
    rows, kind = tensors.get("output.weight", tensors["token_embd.weight"])
    metadata |= {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
    metadata["tokenizer.chat_template.rerank"] = "{query} or {document}"
    paths["yes-no-gguf"] = gguf_files.write(
        root / "rank.gguf", metadata, tensors | {"cls.output.weight": (rows[5:7], kind)}
    )
    return paths


@pytest.fixture(scope="module")
def serving(paths, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "models.toml"
    config.write_text("".join(f"[models.{name}]\nmodel = '{path}'\n" for name, path in paths.items()))
    flags = ["--kv-dtype", "float32", "--cache-memory", "256MiB", "--max-loaded", 4]
    with Server(f"--config={config}", *flags) as server:
        yield server


def embed(server, model, texts, **body):
    answer = server.post("/v1/embeddings", model=model, input=texts, **body)
    return np.array([each["embedding"] for each in answer["data"]], np.float32)


def scores(server, model, documents, query=QUERY, **body):
    results = server.post("/v1/rerank", model=model, query=query, documents=documents, **body)["results"]
    assert results == sorted(results, key=lambda each: -each["relevance_score"])
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


def refusal(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 400, response.text
    return response.text


@pytest.mark.parametrize(
    ("name", "judge", "pooling"),
    [
        ("minilm", "minilm", "mean"),
        ("decoder", "decoder", "last"),
        pytest.param("minilm-gguf", "minilm", "mean", marks=slow),
        pytest.param("cls", "cls", "cls", marks=slow),
        pytest.param("nomic-gguf", "nomic", "mean", marks=slow),
        pytest.param("hybrid", "hybrid", "last", marks=slow),
    ],
)
def test_embeddings_agree_with_transformers_and_a_batch_changes_no_bit(serving, paths, name, judge, pooling):
    texts = [text[:600] if judge in ("cls", "nomic") else text for text in TEXTS if text or pooling != "last"]
    together = embed(serving, name, texts)
    expected = [made.judged_embedding(paths[judge], text, pooling) for text in texts]
    assert np.abs(together - expected).max() < 2e-5
    with ThreadPoolExecutor(3) as clients:
        alone = list(clients.map(lambda text: embed(serving, name, text, cache_salt=text[:9])[0], texts))
    assert np.array_equal(alone, together)
    assert np.array_equal(embed(serving, name, texts[::-1] * 12), np.tile(together[::-1], (12, 1)))


def test_the_clients_get_lists_base64_and_dimensions(serving):
    whole = embed(serving, "minilm", TEXTS)
    answer = serving.openai.embeddings.create(model="minilm", input=TEXTS)  # This client asks for base64.
    assert (
        np.array_equal([each.embedding for each in answer.data], whole) and answer.usage.prompt_tokens > 300
    )
    short = embed(serving, "minilm", TEXTS, dimensions=32)
    assert np.allclose(short, whole[:, :32] / np.linalg.norm(whole[:, :32], axis=1, keepdims=True), atol=1e-6)
    tokens = serving.post("/tokenize", model="minilm", prompt=TEXTS[0])["tokens"]
    assert np.array_equal(embed(serving, "minilm", tokens), whole[:1])
    (native,) = serving.post("/embedding", model="minilm", content=TEXTS[0])
    assert np.array_equal(np.float32(native["embedding"]), whole[:1])
    client = ollama.Client(serving.url)
    assert np.array_equal(np.float32(client.embed("minilm:latest", TEXTS).embeddings), whole)
    raw = np.array(client.embeddings("minilm", TEXTS[0]).embedding)
    assert np.allclose(raw / np.linalg.norm(raw), whole[0], atol=1e-6) and np.linalg.norm(raw) > 2


@slow
def test_langchain_embeds_through_ollamas_api(serving):
    from langchain_ollama import OllamaEmbeddings

    embedder = OllamaEmbeddings(model="minilm", base_url=serving.url, validate_model_on_init=True)
    assert np.array_equal(np.float32(embedder.embed_documents(TEXTS)), embed(serving, "minilm", TEXTS))


def test_a_long_input_is_refused_unless_the_protocol_asks_for_truncation(serving, paths):
    long = f"unaffable {words(509)} unaffable " + words(20_000)
    assert "input[1]" in refusal(serving, "/v1/embeddings", model="minilm", input=["a", long])
    assert "too long" in refusal(serving, "/api/embed", model="minilm", input=long, truncate=False)
    assert len(embed(serving, "minilm", words(510))) == 1
    assert "513 tokens > 512" in refusal(serving, "/v1/embeddings", model="minilm", input=words(511))
    for length, ours in (
        (512, serving.post("/api/embed", model="minilm", input=long)["embeddings"][0]),
        (3, embed(serving, "minilm", long, truncate_prompt_tokens=3)[0]),
    ):
        expected = made.judged_embedding(paths["minilm"], long, "mean", truncation=True, max_length=length)
        assert np.abs(ours - expected).max() < 2e-5
    assert "documents[0]" in refusal(serving, "/v1/rerank", model="marco", query=QUERY, documents=[long])
    expected = made.judged_logit(paths["marco"], QUERY, long, truncation="only_second", max_length=512)
    assert scores(serving, "marco", [long], truncate=True, raw_scores=True) == pytest.approx(
        [expected], abs=1e-3
    )
    assert scores(serving, "marco", [long], max_tokens_per_doc=3) == scores(serving, "marco", ["unaffable"])


@pytest.mark.parametrize("name", ["marco", pytest.param("xlm", marks=slow)])
def test_a_cross_encoder_gives_transformers_scores(serving, paths, name):
    documents = [*(each[:500] for each in DOCUMENTS), "a [SEP] forged end"]
    expected = [made.judged_logit(paths[name], QUERY, each, split_special_tokens=True) for each in documents]
    assert scores(serving, name, documents, raw_scores=True) == pytest.approx(expected, abs=1e-3)
    assert scores(serving, name, documents) == pytest.approx(1 / (1 + np.exp(-np.array(expected))), abs=1e-3)
    best = int(np.argmax(expected))
    body = {"model": name, "query": QUERY, "top_n": 1}
    objects = [{"text": each} for each in documents]
    (result,) = serving.post("/rerank", **body, documents=objects, return_documents=True)["results"]
    assert (result["index"], result["document"]) == (best, objects[best])
    assert [each["index"] for each in serving.post("/rerank", **body, texts=documents)] == [best]


def test_a_decoder_reranks_by_yes_or_no_and_computes_the_query_once(serving, paths):
    query, documents = words(200), [f"{number} {words(10)}" for number in range(8)]
    body = {"model": "yes-no", "query": query, "documents": documents, "instruction": "Find {document}"}
    answer = serving.post("/v1/rerank", **body)
    assert cached(answer) >= 7 * 240
    expected = [
        made.judged_chance_of_yes(paths["yes-no"], "Find {document}", query, each) for each in documents
    ]
    assert [each["index"] for each in answer["results"]] == list(np.argsort(expected)[::-1])
    assert [each["relevance_score"] for each in answer["results"]] == pytest.approx(
        sorted(expected)[::-1], abs=1e-4
    )
    assert serving.post("/v1/rerank", **body, cache_salt="cold")["results"] == answer["results"]


@pytest.mark.parametrize("name", ["decoder", pytest.param("hybrid", marks=slow)])
def test_a_shared_instruction_is_computed_once(serving, name):
    instruction = words(100)
    texts = [f"{instruction} {number} {words(5)}" for number in range(70)]
    assert cached(serving.post("/v1/embeddings", model=name, input=texts)) >= 69 * 100


@slow
def test_a_decoders_gguf_file_declares_its_pooling(serving):
    source = FIXTURES / "models/qwen3"
    expected = made.judged_embedding(source, "Hello there", "last")
    assert np.abs(embed(serving, "decoder-gguf", "Hello there")[0] - expected).max() < 1e-3
    tokenizer, judge = made._judge(transformers.AutoModelForCausalLM, source)
    logits = judge(tokenizer("this or that", return_tensors="pt").input_ids).logits[0, -1].tolist()
    ours = scores(serving, "yes-no-gguf", ["that"], "this", raw_scores=True)
    assert ours == pytest.approx([logits[5] - logits[6]], abs=1e-2)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", {"model": "chat", "input": "a"}, "neither embeds nor reranks"),
        ("/v1/embeddings", {"model": "marco", "input": "a"}, "gives no embeddings"),
        ("/v1/rerank", {"model": "minilm", "query": "a", "documents": ["b"]}, "cannot rerank"),
        ("/v1/completions", {"model": "minilm", "prompt": "a"}, "generates no text"),
        (
            "/api/chat",
            {"model": "decoder", "messages": [{"role": "user", "content": "a"}]},
            "generates no text",
        ),
        ("/v1/embeddings", {"model": "decoder", "input": ["a", ""]}, "input[1]: it is empty"),
        ("/v1/embeddings", {"model": "minilm", "input": []}, "must not be empty"),
        ("/v1/embeddings", {"model": "minilm", "input": ["a", None]}, "a text or token ids"),
        ("/v1/embeddings", {"model": "minilm", "input": [[1, "a"]]}, "out of range"),
        ("/v1/embeddings", {"model": "minilm", "input": [30522]}, "out of range"),
        ("/v1/embeddings", {"model": "minilm", "input": ["a"] * 2049}, "at most 2,048"),
        ("/v1/embeddings", {"model": "minilm", "input": "a", "dimensions": 385}, "at most 384"),
        ("/v1/embeddings", {"model": "minilm", "input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/rerank", {"model": "marco", "query": "a", "documents": [1]}, "strings"),
        ("/v1/rerank", {"model": "marco", "query": "a " * 600, "documents": ["b"]}, "the query is too long"),
        (
            "/v1/rerank",
            {"model": "marco", "query": "a", "texts": ["b"], "instruction": "c"},
            "no instruction",
        ),
    ],
)
def test_bad_requests_name_their_cause(serving, path, body, cause):
    assert cause in refusal(serving, path, **body)
