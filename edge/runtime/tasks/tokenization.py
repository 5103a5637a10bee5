"""Builds the tokenizer that transformers would build from a model's files, or names what it cannot."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import tokenizers
from msgspec import UNSET, Struct, UnsetType, structs

from edge.core.errors import LoadError, quoted
from edge.handler import BadInput
from edge.repository.text_file import read_text
from edge.runtime.tasks.sidecars import Sidecars, cannot_apply, converted
from edge.runtime.tasks.token_template import Template

_CONFIG = "tokenizer_config.json"
#: The classes that are BERT's WordPiece, which `vocab.txt` is enough for.
_WORDPIECE_CLASSES = (
    "bert", "convbert", "distilbert", "electra", "layoutlm", "lxmert", "mobilebert", "mpnet", "retribert",
    "squeezebert",
)  # fmt: skip
#: These take `tokenizer.json` as it is.
_GENERIC_CLASSES = ("pretrained", "tokenizersbackend")
_LOWERCASING_CLASSES = ("albert", "debertav2", "rembert", "xlnet")
#: Some releases of transformers rebuild these classes' template from `add_bos_token` and `add_eos_token`.
_RETEMPLATING_CLASSES = ("codellama", "cohere", "gemma", "gptneox", "llama")
_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_MPNET_TOKENS = {"unk": "[UNK]", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_BERT_NORMALIZER = {
    "type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "strip_accents": None,
    "lowercase": True,
}  # fmt: skip
#: transformers writes 1e30 as `model_max_length` when it knows no limit.
NO_LIMIT = 1_000_000
#: The tokenizer takes a hundred bytes and more for each character, and aborts if it is refused them.
_MOST_CHARACTERS = 1 << 20


class _Token(Struct, frozen=True):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def entry(self, number: int) -> dict[str, Any]:
        """As `added_tokens` of `tokenizer.json` holds it."""
        normalized = not self.special if self.normalized is None else self.normalized
        return structs.asdict(self) | {"id": number, "normalized": normalized}


class TokenizerConfig(Struct, frozen=True):
    """The keys of `tokenizer_config.json` that bear on the tokens of one text."""

    tokenizer_class: str | None = None
    auto_map: Any = None
    model_max_length: float | None = None
    max_len: float | None = None
    truncation_side: str | None = None
    padding_side: str | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | UnsetType | None = UNSET
    tokenize_chinese_chars: bool | None = None
    add_prefix_space: bool | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    split_special_tokens: bool = False
    added_tokens_decoder: dict[str, _Token] = {}
    additional_special_tokens: list[str | _Token] | None = None
    extra_special_tokens: list[str | _Token] | dict[str, str | _Token] | None = None
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    sep_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    cls_token: str | _Token | None = None
    mask_token: str | _Token | None = None

    @property
    def family(self) -> str:
        """`bert` for BertTokenizerFast; empty if no class is named."""
        return (self.tokenizer_class or "").removesuffix("Fast").removesuffix("Tokenizer").lower()

    @property
    def limit(self) -> int | None:
        limit = self.model_max_length or self.max_len
        return int(limit) if limit and 0 < limit < NO_LIMIT else None

    def token(self, role: str) -> str | None:
        token = getattr(self, f"{role}_token")
        return token.content if isinstance(token, _Token) else token


def read_tokenizer_config(files: Sidecars, overrides: dict[str, Any]) -> TokenizerConfig:
    saved = files.read_json(_CONFIG, dict[str, Any]) or {}
    if "added_tokens_decoder" not in saved:
        saved |= files.read_json("special_tokens_map.json", dict[str, Any]) or {}
        added = files.read_json("added_tokens.json", dict[str, int]) or {}
        saved["added_tokens_decoder"] = {str(number): {"content": content} for content, number in added.items()}
    config = converted(saved | overrides, TokenizerConfig, _CONFIG)
    if isinstance(config.auto_map, list) or "AutoTokenizer" in str(config.auto_map):
        raise cannot_apply(_CONFIG, "auto_map", config.auto_map)
    if config.truncation_side not in (None, "left", "right"):
        raise cannot_apply(_CONFIG, "truncation_side", config.truncation_side)
    return config


class Tokenizer:
    """A model's tokenizer. It neither cuts nor pads, and `template` adds the special tokens."""

    def __init__(self, files: Sidecars, config: TokenizerConfig, *, model_type: str, vocab_size: int | None) -> None:
        source = "tokenizer.json"
        layout = files.read_json(source, dict[str, Any])
        if layout is None:
            source, layout = "vocab.txt", _wordpiece_layout(files, config, config.family or model_type, vocab_size)
        try:
            saved_side = (layout.get("truncation") or {}).get("direction", "Right").lower()
            self.cuts_left = (config.truncation_side or saved_side) == "left"
            if config.family not in _GENERIC_CLASSES:
                _apply_text_settings(layout, config)
            _add_tokens(layout, config)
            self.special_ids = {token["id"] for token in layout["added_tokens"] if token["special"]}
            self.size = max([len(layout["model"]["vocab"]), *(token["id"] + 1 for token in layout["added_tokens"])])
            # The saved length is whatever the file's last user set: 128 for all-MiniLM-L6-v2, which reads 256.
            layout["padding"] = layout["truncation"] = None
            self._encode = _compiled(layout, config.split_special_tokens)
            _check_template(layout, config, list(self._encode("a").ids))
        except LoadError:
            raise
        except Exception as error:  # Before 1.0, tokenizers raises the base class.
            raise LoadError(f"{source} cannot be used: {quoted(error, 200)}") from error

    def template(self, texts: int) -> Template:
        """For one text, or for a pair. Raises LoadError."""
        samples = ("a 1", "b 2")[:texts]
        try:
            whole = self._encode(*samples)
        except Exception as error:
            raise LoadError(f"the tokenizer cannot join {texts} texts: {quoted(error, 200)}") from error
        return Template([self._ids(sample) for sample in samples], list(whole.ids), list(whole.type_ids))

    def ids(self, text: str, enough: int, *, keeps_end: bool = False) -> list[int]:
        """Of the whole text, or of so much of its start or end that `enough` of them are right. Raises BadInput."""

        def kept(size: int) -> str:
            return text[-size:] if keeps_end else text[:size]

        # Megabytes take the tokenizer seconds.
        size = 16 * enough
        while 2 * size < len(text) and len(self._ids(kept(size))) < enough:
            size *= 8
            if min(2 * size, len(text)) > max(_MOST_CHARACTERS, 256 * enough):
                raise BadInput(f"the text has {len(text)} characters, but hardly any tokens in {size // 8} of them")
        # Twice what fills the limit, so that the cut falls in no word that is kept.
        return self._ids(kept(2 * size))

    def _ids(self, text: str) -> list[int]:
        return list(self._encode(text, add_special_tokens=False).ids)


def _compiled(layout: dict[str, Any], splits_special_tokens: bool) -> Callable[..., Any]:
    """It takes one text or two."""
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(layout))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0
        encode = partial(tokenizer.compile().encode, encode_special_tokens=splits_special_tokens)
        return lambda *texts, **options: encode(texts if len(texts) > 1 else texts[0], **options)
    tokenizer.encode_special_tokens = splits_special_tokens
    return partial(tokenizer.encode)


def _wordpiece_layout(files: Sidecars, config: TokenizerConfig, family: str, vocab_size: int | None) -> dict[str, Any]:
    """What `tokenizer.json` would hold for `vocab.txt`."""
    path = files.find("vocab.txt")
    if path is None:
        raise LoadError("a text model needs tokenizer.json or vocab.txt in the model's folder")
    if family and family not in _WORDPIECE_CLASSES:
        raise LoadError(
            f"vocab.txt is not enough for {quoted(config.tokenizer_class or family)}; add the model's tokenizer.json"
        )
    words = read_text(path, "vocab.txt").rstrip("\n").split("\n")
    # A token's number is its line, so a stray blank line would change every token after it.
    if "" in words and len(words) != vocab_size:
        raise LoadError(f"vocab.txt, line {words.index('') + 1}: it is blank; expected one token on each line")
    vocab = {word: number for number, word in enumerate(words)}
    usual = _MPNET_TOKENS if family == "mpnet" else _BERT_TOKENS
    names = {role: config.token(role) or name for role, name in usual.items()}
    for role in ("unk", "cls", "sep"):
        if names[role] not in vocab:
            raise LoadError(f"vocab.txt lacks {quoted(names[role])}, the {role}_token")
    return {
        "version": "1.0",
        "added_tokens": [_Token(name, special=True).entry(vocab[name]) for name in names.values() if name in vocab],
        "normalizer": dict(_BERT_NORMALIZER),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing"} | {key: [names[key], vocab[names[key]]] for key in ("cls", "sep")},
        "decoder": None,
        "model": {
            "type": "WordPiece",
            "vocab": vocab,
            "unk_token": names["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _apply_text_settings(layout: dict[str, Any], config: TokenizerConfig) -> None:
    """The config wins over what `tokenizer.json` says of case, accents and the leading space."""
    normalizer, splitter = layout.get("normalizer") or {}, layout.get("pre_tokenizer") or {}
    if normalizer.get("type") == "BertNormalizer":
        if config.family in _WORDPIECE_CLASSES:
            normalizer |= _BERT_NORMALIZER
        given = {"lowercase": config.do_lower_case, "handle_chinese_chars": config.tokenize_chinese_chars}
        normalizer |= {key: value for key, value in given.items() if value is not None}
        if config.strip_accents is not UNSET:
            normalizer["strip_accents"] = config.strip_accents
    elif config.family in _LOWERCASING_CLASSES:
        lowercases = any(part.get("type") == "Lowercase" for part in normalizer.get("normalizers", [normalizer]))
        if config.do_lower_case not in (None, lowercases):
            raise _disagreement("do_lower_case")
    if config.add_prefix_space is not None:
        if splitter.get("type") == "ByteLevel":
            splitter["add_prefix_space"] = config.add_prefix_space
        for part in splitter.get("pretokenizers", [splitter]):
            adds_space = part.get("prepend_scheme") != "never" and part.get("add_prefix_space", True)
            if part.get("type") == "Metaspace" and adds_space != config.add_prefix_space:
                raise _disagreement("add_prefix_space")


def _add_tokens(layout: dict[str, Any], config: TokenizerConfig) -> None:
    """Tokens that the config keeps whole, and that `tokenizer.json` does not."""
    added = layout["added_tokens"] = layout.get("added_tokens") or []
    known = {token["content"] for token in added}
    for number, token in config.added_tokens_decoder.items():
        if token.content not in known:
            added.append(token.entry(int(number)))
            known.add(token.content)
    extra = config.extra_special_tokens or []
    named = [config.token(role) for role in ("bos", "eos", *_BERT_TOKENS)]
    others = [*(config.additional_special_tokens or ()), *(extra.values() if isinstance(extra, dict) else extra)]
    for content in (*named, *(each.content if isinstance(each, _Token) else each for each in others)):
        if content and content not in known and (found := _token_id(layout, content)) is not None:
            added.append(_Token(content, special=True).entry(found))
            known.add(content)
    added.sort(key=lambda token: token["id"])


def _token_id(layout: dict[str, Any], content: str) -> int | None:
    vocab = layout["model"]["vocab"]
    numbers = vocab if isinstance(vocab, dict) else {piece: number for number, (piece, _) in enumerate(vocab)}
    return next((token["id"] for token in layout["added_tokens"] if token["content"] == content), numbers.get(content))


def _check_template(layout: dict[str, Any], config: TokenizerConfig, ids: list[int]) -> None:
    """Releases of transformers differ on which file wins here, so neither is taken over the other."""
    for role, wanted, found in (("bos", config.add_bos_token, ids[:1]), ("eos", config.add_eos_token, ids[-1:])):
        token = config.token(role)
        applies = wanted or (wanted is False and config.family in _RETEMPLATING_CLASSES)
        if token and applies and wanted != (found == [_token_id(layout, token)]):
            raise _disagreement(f"add_{role}_token")


def _disagreement(key: str) -> LoadError:
    return LoadError(f"{_CONFIG}: {key} disagrees with tokenizer.json; make both say what the model was trained with")
