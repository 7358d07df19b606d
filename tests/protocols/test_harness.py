"""lm-evaluation-harness is the client here. This test skips without `lm_eval[api]` and `accelerate`."""

import json
import random
import re

import pytest

from tests.support.servers import Server

lm_eval = pytest.importorskip("lm_eval")

PAIRS = (
    "hot:cold big:small up:down fast:slow light:dark wet:dry rich:poor young:old open:closed early:late "
    "strong:weak full:empty hard:soft high:low happy:sad long:short thick:thin near:far clean:dirty good:bad "
    "loud:quiet wide:narrow deep:shallow sweet:sour rough:smooth sharp:blunt true:false win:lose buy:sell "
    "push:pull give:take love:hate laugh:cry start:finish north:south day:night war:peace question:answer "
    "friend:enemy brave:cowardly generous:stingy ancient:modern tight:loose tame:wild guilty:innocent"
)


def task(folder):
    pairs, pick = [pair.split(":") for pair in PAIRS.split()], random.Random(0)
    rows = []
    for word, opposite in pairs:
        choices = [opposite, *pick.sample([other for _, other in pairs if other != opposite], 2), word]
        pick.shuffle(choices)
        rows.append(json.dumps({"word": word, "choices": choices, "answer": choices.index(opposite)}))
    files = {"train": rows[:5], "test": rows[5:]}
    for name, lines in files.items():
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return {
        "task": "opposites",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {name: str(folder / f"{name}.jsonl") for name in files}},
        "output_type": "multiple_choice",
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": 5,
        "doc_to_text": "Question: What is the opposite of {{word}}?\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }


def evaluate(folder, backend, **arguments):
    results = lm_eval.simple_evaluate(backend, arguments, [task(folder)], batch_size=32, device="cpu")
    samples = sorted(results["samples"]["opposites"], key=lambda sample: sample["doc_id"])
    likelihoods = [float(value) for sample in samples for value, _ in sample["filtered_resps"]]
    return results["results"]["opposites"]["acc,none"], likelihoods


@pytest.mark.slow
def test_a_multiple_choice_task_scores_as_with_transformers(model, tmp_path):
    folder = str(model("smollm2"))
    expected, expected_likelihoods = evaluate(tmp_path, "hf", pretrained=folder, dtype="float32")
    with Server(folder) as server:
        url = f"{server.url}/v1/completions"
        accuracy, likelihoods = evaluate(tmp_path, "local-completions", model=folder, base_url=url)
        metrics = server.http.get("/metrics").text
    tokens = {
        tier: float(count) for tier, count in re.findall(r'prompt_tokens_total{tier="(\w+)"} (\S+)', metrics)
    }
    cached = tokens["memory"] / sum(tokens.values())
    gap = max(abs(a - b) for a, b in zip(likelihoods, expected_likelihoods, strict=True))
    print(f"accuracy {accuracy} against {expected}, within {gap:.3f}; {cached:.1%} cached")
    assert accuracy == expected and gap < 0.1 and cached >= 0.8
