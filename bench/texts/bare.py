"""The sentences, and the loop that embeds them with no server around it."""

import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import tokenizers

from bench.peers.session import Array

FEWEST_TOKENS, MOST_TOKENS = 5, 200


class BareLoop:
    """Tokenises all texts, sorts them by length, and runs, pools and normalises them a batch at a time."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options, ["CPUExecutionProvider"])

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, padding=None, truncation=None).ids)

    def sentences(self, count: int) -> list[str]:
        """Sentences and paragraphs of Python's language reference, which comes with the interpreter."""
        paragraphs = [" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")]
        prose = [each for each in paragraphs if re.fullmatch(r"[A-Z][^|=]*\.", each)]
        texts = {*prose, *(sentence for each in prose for sentence in re.split(r"(?<=\.) (?=[A-Z])", each))}
        fitting = [text for text in sorted(texts) if FEWEST_TOKENS <= len(self.encode(text)) <= MOST_TOKENS]
        return random.Random(0).sample(fitting, count)

    def embed(self, texts: list[str], batch_size: int) -> Array:
        rows = [self.encode(text) for text in texts]
        order = sorted(range(len(rows)), key=lambda place: -len(rows[place]))
        pooled = []
        for start in range(0, len(order), batch_size):
            batch = [rows[place] for place in order[start : start + batch_size]]
            ids, mask = np.zeros((2, len(batch), len(batch[0])), np.int64)
            for number, row in enumerate(batch):
                ids[number, : len(row)], mask[number, : len(row)] = row, 1
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            pooled.append((mask[:, None].astype(np.float32) @ self._session.run(None, feed)[0])[:, 0])
        vectors: Array = np.concatenate(pooled)[np.argsort(order)]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors
