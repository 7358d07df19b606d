"""A GGUF file holds only the name of its pre-tokenizer, so this table says how each name splits text.

The names are llama.cpp's, and the patterns those of each model's own tokenizer.
"""

from dataclasses import dataclass

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CHINESE_OR_JAPANESE = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
DEEPSEEK = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES


def _words(digits: str, letter: str = r"\p{L}", after_signs: str = r"[\r\n]*") -> str:
    """Returns the pattern of Llama 3 or Qwen, in which a word is a run of letters."""
    signs = rf" ?[^\s{letter}\p{{N}}]+{after_signs}"
    return rf"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|{digits}|{signs}|{SPACES}"


def _cased_words(
    digits: str, word_end: str = "", except_for: str = "", after_signs: str = r"[\r\n/]*"
) -> str:
    """Returns the pattern of o200k or Tekken, in which a capital after a small letter begins a word."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{except_for}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{except_for}]"
    return (
        rf"{lead}{upper}*{lower}+{word_end}|{lead}{upper}+{lower}*{word_end}|{digits}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+{after_signs}|{SPACES}"
    )


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...] = ()  # Each one splits the pieces that the one before has made.
    composes: bool = False  # Text is first normalised to NFC.
    whole_words: bool = False  # A word in the vocabulary skips the merges.
    adds_bos: bool = False  # The file may override this.
    like_sentencepiece: bool = False  # Characters are merged across words, with byte fallback.


SENTENCEPIECE = PreTokenizer(adds_bos=True, like_sentencepiece=True)
_LLAMA3, _QWEN2 = (_words(THREE_DIGITS),), (_words(DIGIT),)
_O200K = (_cased_words(THREE_DIGITS, f"{CONTRACTION}?"),)
_KIMI = r"\p{Han}+|" + _cased_words(THREE_DIGITS, f"{CONTRACTION}?", r"&&[^\p{Han}]", r"[\r\n]*")
_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion exaone4 gigachat a.x-4.0 mellum granite-docling": PreTokenizer(
        (GPT2,)
    ),
    "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": PreTokenizer((DIGIT, GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}")),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_QWEN2, composes=True),
    "qwen35": PreTokenizer((_words(DIGIT, r"\p{L}\p{M}"),), composes=True),
    "stablelm2 hunyuan solar-open grok-2 megrez kormo domyn-edge": PreTokenizer(_QWEN2),
    "bailingmoe bailingmoe2": PreTokenizer((_words(DIGIT).replace(r"\s*[\r\n]+", r"\s*[\r\n]"),)),
    "seed-coder": PreTokenizer((_words(DIGIT, after_signs=""),)),
    "laguna": PreTokenizer((r"[^\n]+|\n+", *_QWEN2)),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_LLAMA3),
    "glm4 glm5": PreTokenizer(_LLAMA3, whole_words=True),
    "minicpm5": PreTokenizer((THREE_DIGITS, _words(r"\p{N}+")), whole_words=True),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0": PreTokenizer(
        _LLAMA3, whole_words=True, adds_bos=True
    ),
    "gpt-4o inkling2": PreTokenizer(_O200K, whole_words=True),
    "llama4 kanana2 minimax-m2": PreTokenizer(_O200K),
    "tiny_aya cohere2moe": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", *_O200K)),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "tekken pixtral": PreTokenizer((_cased_words(DIGIT),), whole_words=True, adds_bos=True),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer((THREE_DIGITS, CHINESE_OR_JAPANESE, DEEPSEEK)),
    "gemma4": SENTENCEPIECE,
}
PRE_TOKENIZERS = {name: pre for names, pre in _BY_NAMES.items() for name in names.split()}
