"""These helpers drive a model's MTP head, and judge it with transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from warmstate.core.speculative.drafter import Drafter, Proposal
from warmstate.executor.mtp import MtpDrafter

PROMPT = np.random.default_rng(0).integers(2, 290, 90).tolist()
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 5}
OPTIONS = {"kv_dtype": "float32", "cache_memory": "16MiB"}
DEPTH = 3


class Judge:
    def __init__(self, folder):
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._model.config.num_mtp_layers = 1
        self._model.config.mtp_layer_types = ["full_attention"]
        self._head = MtpModel.from_pretrained(self._model)

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """Before each draft that follows the tokens."""
        states = self._model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        rows = []
        for depth in range(len(drafts)):
            inputs = torch.tensor([[*tokens[1:], *drafts[:depth]]])
            positions = torch.arange(1, inputs.shape[1] + 1)[None]
            output = self._head.forward_layer(0, states, positions, None, input_ids=inputs)[:, -1:]
            states = torch.cat([states, output], dim=1)
            rows.append(self._model.lm_head(output)[0, 0].numpy())
        return np.array(rows)


class HeadAfter(Drafter):
    """Asks the head once a sequence is so long, and another drafter until then."""

    def __init__(self, length=0, before=None):
        super().__init__(has_head=True)
        self._length, self._before = length, before

    def propose(self, draftees):
        if len(draftees[0].tokens) < self._length:
            return self._before.propose(draftees)
        return [Proposal(from_head=min(DEPTH, each.room)) for each in draftees]


@pytest.fixture
def passes(monkeypatch):
    """For each time that the head drafted: the sequence's length, the drafts, and the logits before each."""
    seen, draft = [], MtpDrafter.draft

    def recording(self, chunks):
        logits, rows = self._logits, []
        self._logits = lambda *arguments: rows.append(logits(*arguments).copy()) or rows[-1]
        drafts = draft(self, chunks)
        self._logits = logits
        seen.append((chunks[0].stop, drafts[0], np.array([row[0] for row in rows])))
        return drafts

    monkeypatch.setattr(MtpDrafter, "draft", recording)
    return seen


def mtp_gap(judge, passes, prompt, reply):
    """Returns the largest difference between the recorded logits and the judge's."""
    whole, gaps = [*prompt, *reply.tokens], []
    while passes:
        length, drafts, logits = passes.pop()
        gaps.append(np.abs(logits - judge.logits(whole[:length], drafts)[:, : logits.shape[1]]).max())
    return max(gaps)
