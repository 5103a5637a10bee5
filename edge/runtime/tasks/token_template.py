"""Puts a model's special tokens around the tokens of one text or two, and cuts them to fit."""

from collections.abc import Sequence

from msgspec import Struct

from edge.core.errors import LoadError


class Tokens(Struct):
    """One row of a text model's input, before padding."""

    ids: list[int]
    type_ids: list[int]
    #: So many at the start are a prompt's, and are left out of the pooling.
    unpooled: int = 0


class Template:
    """What a tokenizer's post-processor adds, read off its encoding of samples.

    The library would cut each text as it joins them, but at one length and from one side for all callers.
    """

    def __init__(self, samples: Sequence[list[int]], ids: list[int], type_ids: list[int]) -> None:
        #: The special tokens before each text, and then those after the last.
        self._around: list[Tokens] = []
        self._text_types: list[int] = []
        at = 0
        for sample in samples:
            start = next((i for i in range(at, len(ids)) if sample and ids[i : i + len(sample)] == sample), None)
            if start is None:
                raise LoadError("the tokenizer's post-processor does more than add special tokens")
            self._around.append(Tokens(ids[at:start], type_ids[at:start]))
            self._text_types.append(type_ids[start])
            at = start + len(sample)
        self._around.append(Tokens(ids[at:], type_ids[at:]))
        self.special_count = sum(len(each.ids) for each in self._around)

    def join(self, texts: Sequence[list[int]]) -> Tokens:
        ids, type_ids = list(self._around[0].ids), list(self._around[0].type_ids)
        for text, kind, after in zip(texts, self._text_types, self._around[1:], strict=True):
            ids += text + after.ids
            type_ids += [kind] * len(text) + after.type_ids
        return Tokens(ids, type_ids)

    def strip(self, ids: list[int]) -> list[int]:
        """One text's own tokens, whether or not these are around them."""
        before, after = self._around[0].ids, self._around[-1].ids
        ids = ids[len(before) :] if ids[: len(before)] == before else ids
        return ids[: -len(after)] if after and ids[-len(after) :] == after else ids


def cut_to_fit(texts: Sequence[list[int]], room: int, *, keeps_end: bool) -> list[list[int]]:
    """Of a pair, the longer gives way first, as with transformers' `longest_first`."""
    lengths = [min(len(text), room) for text in texts]
    if sum(lengths) > room:
        shorter = int(len(texts[0]) > len(texts[1]))
        lengths[shorter] = min(lengths[shorter], room // 2)
        lengths[1 - shorter] = room - lengths[shorter]
    return [text[len(text) - n :] if keeps_end else text[:n] for text, n in zip(texts, lengths, strict=True)]
