"""The tags with which replies mark thoughts and calls."""

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

GEMMA_THINK_OPEN, GEMMA_THINK_CLOSE = "<|channel>", "<channel|>"
GEMMA_CALL_OPEN, GEMMA_CALL_CLOSE = "<|tool_call>", "<tool_call|>"
GEMMA_QUOTE = '<|"|>'
LIST_OPEN, LIST_CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
# Of gpt-oss's harmony format.
START, CHANNEL, CONSTRAIN, MESSAGE, END = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)

# Tokenizers make these special tokens, yet readers and grammars need their text.
CONTROL_TAGS = (
    *(GEMMA_THINK_OPEN, GEMMA_THINK_CLOSE, GEMMA_CALL_OPEN, GEMMA_CALL_CLOSE, GEMMA_QUOTE),
    *(LIST_OPEN, LIST_CLOSE),
    *(START, CHANNEL, CONSTRAIN, MESSAGE, END),
)
# These end a reply, though a model's config may name only some of them.
REPLY_ENDS = ("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>")
