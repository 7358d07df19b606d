"""Gives a plain transformers Qwen3.5 loop a prefix cache.

`warmstate.cache` decides who owns what, and this file owns the tensors.

python examples/transformers_prefix_cache.py MODEL
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from warmstate.cache import CacheSpec, Lease, PrefixCache, Span


class CachedModel:
    def __init__(self, name: str, budget_bytes: int = 1 << 30) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        config = self.config = self.model.config.get_text_config()
        self.attention = [i for i, kind in enumerate(config.layer_types) if kind == "full_attention"]
        self.linear = [i for i, kind in enumerate(config.layer_types) if kind == "linear_attention"]
        heads, key_dim = config.linear_num_value_heads, config.linear_key_head_dim
        channels = 2 * config.linear_num_key_heads * key_dim + heads * config.linear_value_head_dim
        kv = torch.Size((len(self.attention), 2, config.num_key_value_heads, config.head_dim))
        conv = torch.Size((len(self.linear), channels, config.linear_conv_kernel_dim))
        ssm = torch.Size((len(self.linear), heads, key_dim, config.linear_value_head_dim))

        spec = CacheSpec(4 * kv.numel(), 4 * (conv.numel() + ssm.numel()), budget_bytes)
        self.cache = PrefixCache(spec)
        self.kv = torch.empty(spec.max_tokens, *kv)  # with a page size of 1, a page is a token
        self.conv, self.ssm = torch.empty(spec.max_slots, *conv), torch.empty(spec.max_slots, *ssm)

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], int]:
        """Greedy. Returns the new tokens, and how many of the prompt's were reused."""
        lease = self.cache.acquire(prompt)
        assert lease is not None, "a lone request always fits"
        reply: list[int] = []
        while len(reply) < count and self.cache.reserve(lease, len(lease.tokens)):
            for span in self.cache.prepare(lease):  # one for each checkpoint on the way, and the rest
                logits = self.run_span(lease, span)
            self.cache.commit(lease)
            reply.append(int(logits.argmax()))
            lease.extend(reply[-1:])
        self.cache.release(lease)
        return reply, lease.match.restored

    @torch.no_grad()
    def run_span(self, lease: Lease, span: Span) -> torch.Tensor:
        pages, op = torch.from_numpy(lease.pages[: span.stop]).long(), span.op
        past = DynamicCache(config=self.config)
        if span.start > 0:
            slot = op.restore_src_slot_id if op.restore_prefix_hash else op.linear_state_id
            for number, layer in enumerate(self.linear):
                past.update_conv_state(self.conv[slot, number][None].clone(), layer)
                past.update_recurrent_state(self.ssm[slot, number][None].clone(), layer)
            for number, layer in enumerate(self.attention):
                keys, values = self.kv[pages[: span.start], number].permute(1, 2, 0, 3)
                past.update(keys[None], values[None], layer)

        tokens = torch.from_numpy(lease.tokens.ids[span.start : span.stop]).long()
        logits = self.model(tokens[None], cache=past, logits_to_keep=1).logits[0, -1]

        # Only the live slot and the span's own pages are ever written.
        for number, layer in enumerate(self.linear):
            self.conv[op.linear_state_id, number] = past.layers[layer].conv_states[0][0]
            self.ssm[op.linear_state_id, number] = past.layers[layer].recurrent_states[0][0]
        for number, layer in enumerate(self.attention):
            both = torch.cat([past.layers[layer].keys, past.layers[layer].values])
            self.kv[pages[span.start :], number] = both[:, :, span.start :].permute(2, 0, 1, 3)
        return logits


def main() -> None:
    model, tokenizer = CachedModel(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
    document = "The lighthouse keeper wrote down the weather every hour. " * 40
    for question in ("Who wrote?", "What was written?", "How often?"):
        prompt = tokenizer.encode(document + question)
        reply, reused = model.generate(prompt, 8)
        print(f"reused {reused} of {len(prompt)} tokens: {tokenizer.decode(reply)!r}")


if __name__ == "__main__":
    main()
