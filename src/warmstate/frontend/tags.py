"""These are the tags with which models mark reasoning, tool calls and the end of a reply."""

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"

GEMMA_THINK_OPEN, GEMMA_THINK_CLOSE = "<|channel>", "<channel|>"
GEMMA_CALL_OPEN, GEMMA_CALL_CLOSE = "<|tool_call>", "<tool_call|>"
GEMMA_QUOTE = '<|"|>'
LIST_OPEN, LIST_CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
GRANITE_CALL_OPEN = "<|tool_call|>"
# These belong to GLM.
KEY_OPEN, KEY_CLOSE, VALUE_OPEN, VALUE_CLOSE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
GLM_TAGS = (KEY_OPEN, KEY_CLOSE, VALUE_OPEN, VALUE_CLOSE)
MISTRAL_THINK_OPEN, MISTRAL_THINK_CLOSE = "[THINK]", "[/THINK]"
MISTRAL_CALL_OPEN, MISTRAL_CALL_ID, MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
# These belong to gpt-oss's harmony format.
START, MESSAGE, END = "<|start|>", "<|message|>", "<|end|>"
CHANNEL, CONSTRAIN = "<|channel|>", "<|constrain|>"
HARMONY_TAGS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
END_OF_MESSAGE = "<|eom|>"  # Muse Glimmer has this in place of END.
INKLING_MODEL, INKLING_END = "<|message_model|>", "<|end_message|>"
INKLING_THINKING, INKLING_TEXT = "<|content_thinking|>", "<|content_text|>"
INKLING_CALL = "<|content_invoke_tool_json|>"
INKLING_TAGS = (INKLING_MODEL, INKLING_THINKING, INKLING_TEXT, INKLING_CALL, INKLING_END)

# Tokenizers mark these as special tokens, but parsers and grammars need their text.
GEMMA_TAGS = (GEMMA_THINK_OPEN, GEMMA_THINK_CLOSE, GEMMA_CALL_OPEN, GEMMA_CALL_CLOSE, GEMMA_QUOTE)
MISTRAL_TAGS = (
    MISTRAL_THINK_OPEN,
    MISTRAL_THINK_CLOSE,
    MISTRAL_CALL_OPEN,
    MISTRAL_CALL_ID,
    MISTRAL_ARGUMENTS,
)
CONTROL_TAGS = (
    *(*GEMMA_TAGS, LIST_OPEN, LIST_CLOSE, *HARMONY_TAGS, *GLM_TAGS, *MISTRAL_TAGS),
    *(GRANITE_CALL_OPEN, END_OF_MESSAGE, *INKLING_TAGS),
)
# These end a reply, though a model's config may name only some of them.
REPLY_ENDS = (
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|eot|>"),
    "<|content_model_end_sampling|>",
)
