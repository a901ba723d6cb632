"""Counting n-grams of strings or integers."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from reprokit.dialects.onnx.rules.common import Texts, onnx_op, strings_of
from reprokit.errors import ProgramError
from reprokit.ir.types import ShapeError, float32, string
from reprokit.limits import require_memory
from reprokit.loops import Cast, Constant, Tensor
from reprokit.ops.lowering import on_host
from reprokit.ops.rules import Floats, Ints


def _columns_by_ngram(pool: Sequence[Any], starts: Ints, columns: Ints) -> dict[tuple[Any, ...], int]:
    """The pool holds all 1-grams, then all 2-grams and so on, each length from its own start."""
    ngrams: list[tuple[Any, ...]] = []
    for length, (start, end) in enumerate(itertools.pairwise([*starts, len(pool)]), start=1):
        if not 0 <= start <= end or (end - start) % length:
            raise ProgramError(f"Its ngram_counts do not cut its pool into whole {length}-grams.")
        ngrams += [tuple(pool[first : first + length]) for first in range(start, end, length)]
    if len(ngrams) != len(columns) or min(columns, default=-1) < 0:
        raise ProgramError(f"Its ngram_indexes must give a position for each of its {len(ngrams)} n-grams.")
    return dict(zip(ngrams, columns, strict=True))


@onnx_op("TfIdfVectorizer", rounds=False)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: Texts = (),
    weights: Floats = (),
) -> Tensor:
    if x.ndim > 2:
        raise ShapeError(f"Its input must be a matrix or one row, not {x!r}.")
    pool = strings_of(pool_strings).tolist() if x.dtype is string else pool_int64s
    columns, width = _columns_by_ngram(pool, ngram_counts, ngram_indexes), max(ngram_indexes) + 1
    lengths = range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)
    rows = x.shape[0] if x.ndim == 2 else 1
    require_memory(8 * max(rows, 1) * width)

    def count(array: np.ndarray) -> np.ndarray:
        counts = np.zeros((rows, width), np.int64)
        for own, items in zip(counts, array.reshape(rows, array.size // max(rows, 1)).tolist(), strict=True):
            for length in lengths:
                for stride in range(1, 2 + (min(max_skip_count, len(items)) if length > 1 else 0)):
                    for ngram in zip(*(items[place * stride :] for place in range(length)), strict=False):
                        if ngram in columns:
                            own[columns[ngram]] += 1
        return counts if array.ndim == 2 else counts[0]

    counts = on_host(count, x)
    frequencies = Cast(float32, counts > 0 if mode == "IDF" else counts)
    if mode == "TF" or not weights:
        return frequencies
    if len(weights) != len(ngram_indexes):
        raise ProgramError(f"It has {len(weights)} weights for {len(ngram_indexes)} n-grams.")
    by_column = np.zeros(width, np.float32)
    by_column[list(ngram_indexes)] = weights
    return frequencies * Constant(by_column)
