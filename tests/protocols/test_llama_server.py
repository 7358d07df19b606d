"""llama-server's own paths answer in its forms."""

import openai

from tests.support.servers import words

GREEDY = {"n_predict": 4, "temperature": 0}


def test_completion_continues_texts_tokens_and_lists_of_them(server):
    text, other = words(20), words(9)
    expected = server.complete(text)["choices"][0]
    answer = server.post("/completion", prompt=text, n_probs=2, return_tokens=True, **GREEDY)
    assert (answer["content"], answer["prompt"], answer["stop_type"]) == (expected["text"], text, "limit")
    scores = answer["completion_probabilities"]
    assert [each["logprob"] for each in scores] == expected["logprobs"]["token_logprobs"]
    assert (
        [each["id"] for each in scores]
        == [each["top_logprobs"][0]["id"] for each in scores]
        == answer["tokens"]
    )
    assert answer["generation_settings"].items() >= GREEDY.items()
    tokens = server.post("/tokenize", content=text)["tokens"]
    mixed = [*tokens[:5], server.post("/detokenize", tokens=tokens[5:])["content"]]
    answers = server.post("/completion", prompt=[other, tokens, mixed], **GREEDY)
    assert [(each["index"], each["content"]) for each in answers[1:]] == [
        (1, expected["text"]),
        (2, expected["text"]),
    ]
    events = server.events("/completion", prompt=text, **GREEDY)
    assert "".join(each["content"] for each in events) == expected["text"] and events[-1]["stop"]
    for prompt in ([], [None], [{"a": 1}], [1, None], [[[1]]]):
        assert server.http.post("/completion", json={"prompt": prompt}).status_code == 400


def test_openais_routes_need_no_prefix_and_props_describes_the_model(server):
    client = openai.OpenAI(base_url=server.url, api_key="none")
    assert client.completions.create(model="any", prompt="Hello", max_tokens=2).usage.completion_tokens == 2
    assert server.post("/completions", model="any", prompt="Hello", **GREEDY)["tokens_predicted"] == 4
    messages = [{"role": "user", "content": "Hello"}]
    assert client.chat.completions.create(model="any", messages=messages, max_tokens=2).choices
    response = client.responses.create(model="any", input="Hello", max_output_tokens=2)
    assert client.responses.retrieve(response.id).usage == response.usage
    props = server.http.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 20000 and "<|im_start|>" in props["chat_template"]
    assert [each.id for each in client.models.list()] == [props["model_alias"]]
