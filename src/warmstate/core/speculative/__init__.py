"""Speculative decoding proposes a reply's next tokens, so that one step can verify several."""
