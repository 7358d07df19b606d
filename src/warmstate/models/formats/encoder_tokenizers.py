"""This module rebuilds BERT's WordPiece tokenizer, or XLM-RoBERTa's Unigram one, from a GGUF file."""

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from warmstate.models.formats.gguf import Metadata, Strings

KINDS = ("bert", "t5")  # GGUF gives WordPiece and Unigram these names.
SPACE = "\u2581"


def build(settings: Metadata) -> Tokenizer:
    """`settings` are the keys under `tokenizer.ggml`."""
    tokens, kinds = list(settings.typed("tokens", Strings)), settings.typed("token_type", list)
    tokenizer = (_word_piece if settings["model"] == "bert" else _unigram)(settings, tokens, kinds)
    special = (token for token, kind in zip(tokens, kinds, strict=True) if kind == TokenType.CONTROL)
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=True) for token in special])
    return tokenizer


def _word_piece(settings: Metadata, tokens: list[str], kinds: list[int]) -> Tokenizer:
    # The file marks the pieces that begin a word, where WordPiece marks those that continue one.
    pieces = [
        token if kind == TokenType.CONTROL else token[1:] if token.startswith(SPACE) else f"##{token}"
        for token, kind in zip(tokens, kinds, strict=True)
    ]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    unknown = pieces[settings.get("unknown_token_id", 100)]
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=settings.get("normalizer.lowercase", True),
        strip_accents=settings.get("normalizer.strip_accents"),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    first = settings.get("cls_token_id", settings.get("bos_token_id", 101))
    last = settings.get("seperator_token_id", 102)  # GGUF spells the key so.
    tokenizer.post_processor = processors.BertProcessing((pieces[last], last), (pieces[first], first))
    return tokenizer


def _unigram(settings: Metadata, tokens: list[str], kinds: list[int]) -> Tokenizer:
    scored = list(zip(tokens, settings.typed("scores", list), strict=True))
    tokenizer = Tokenizer(models.Unigram(scored, settings.get("unknown_token_id", 3), byte_fallback=False))
    steps: list[normalizers.Normalizer] = []
    if charsmap := settings.get("precompiled_charsmap"):
        steps.append(normalizers.Precompiled(bytes(each & 255 for each in charsmap)))
    if settings.get("remove_extra_whitespaces"):
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    scheme = "always" if settings.get("add_space_prefix") else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    first, last = settings.get("bos_token_id", 0), settings.get("eos_token_id", 2)
    tokenizer.post_processor = processors.RobertaProcessing((tokens[last], last), (tokens[first], first))
    return tokenizer
