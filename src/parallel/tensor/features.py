"""Which features each rank works on between a tensor-parallel pair.

Weights are always cut evenly. Where that cut goes through a head, or through a fused layer, the ranks trade features
so that each has whole heads, and the module is shown its own number of them. These are guesses, which a check settles.
"""

import copy
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ...integrations.replacing import replacing
from ..collectives import Ranges, balanced_sizes, shard_sizes
from .styles import features_of

_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads", "nhead")
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "dim_head", "d_head")
_WIDTHS = {
    *("embed_dim", "hidden_size", "all_head_size", "split_size", "inner_dim", "dim", "d_model", "n_embd", "width"),
    *("intermediate_size", "hidden_dim"),
}


class Pair(NamedTuple):
    """Some `"colwise"` layers, and the `"rowwise"` ones that they lead to.

    Attributes:
        holders: The modules that contain these layers, and whose code runs between them.
    """

    columns: list[nn.Module]
    rows: list[nn.Module]
    holders: list[nn.Module]


@dataclass
class Layout:
    """One way to keep a module's features split.

    Attributes:
        features: For a layer, each rank's outputs or inputs. Without an entry they are those of the rank's weights.
        counts: The attributes that have another value on this rank.
        config_counts: The same for a module's `config`, which it shares with others.
    """

    features: dict[nn.Module, list[Ranges]] = field(default_factory=dict)
    counts: dict[nn.Module, dict[str, int]] = field(default_factory=dict)
    config_counts: dict[nn.Module, dict[str, int]] = field(default_factory=dict)

    @contextmanager
    def showing_counts(self) -> Iterator[None]:
        """The context in which the modules see this rank's counts."""
        with ExitStack() as stack:
            for holder, counts in self.counts.items():
                stack.enter_context(replacing(vars(holder), **counts))
            for holder, counts in self.config_counts.items():
                config = copy.copy(holder.config)
                vars(config).update(counts)
                stack.enter_context(replacing(vars(holder), config=config))
            yield


class Guess(NamedTuple):
    """How a module may work.

    Attributes:
        has_sections: Whether a fused layer has all queries, then all keys, then all values; or else head after head.
        reads_heads: Whether its code takes the number of heads from an attribute.
        reads_widths: The same for the number of features.
    """

    has_sections: bool
    reads_heads: bool
    reads_widths: bool


GUESSES = [
    Guess(sections, *reads) for sections in (False, True) for reads in ((False, False), (True, False), (True, True))
]


def even_features(count: int, ranks: int) -> list[Ranges]:
    """Those whose weights each rank holds."""
    return [[own] for own in _runs(shard_sizes(count, ranks))]


def head_size_of(holders: list[nn.Module], width: int) -> int | None:
    """That of attention with `width` features, if one of the modules tells it."""
    for holder in holders:
        attributes = {name: value for name, value in vars(holder).items() if type(value) is int and value > 0}
        for name in (*_HEAD_COUNTS, *_HEAD_SIZES):
            if name in attributes and width % attributes[name] == 0:
                return width // attributes[name] if name in _HEAD_COUNTS else attributes[name]
    return None


def lay_out(pairs: list[Pair], guess: Guess, rank: int, ranks: int) -> Layout | None:
    """`None` if the features cannot be divided in this way."""
    layout = Layout()
    for pair in pairs:
        heads = _Heads(pair, ranks)
        if not all(heads.queries):
            return None
        for layer in (*pair.columns, *pair.rows):
            count = features_of(layer)[0 if layer in pair.rows else 1]
            features = heads.features(count, guess.has_sections and layer in pair.columns)
            if features is None:
                return None
            if features != even_features(count, ranks):
                layout.features[layer] = features
        for holder in pair.holders:
            if counts := heads.own_counts(vars(holder), guess, rank):
                layout.counts[holder] = counts
            config = getattr(vars(holder).get("config"), "__dict__", {})
            if counts := heads.own_counts(config, guess, rank):
                layout.config_counts[holder] = counts
    return layout


class _Heads:
    """The heads of one pair. In an MLP, each feature counts as one.

    Attributes:
        queries: Each rank's heads.
        keys: Each rank's heads of keys and values. Where there are too few, several ranks have the same one.
    """

    def __init__(self, pair: Pair, ranks: int) -> None:
        self._width, _ = features_of(pair.rows[0])
        head_size = head_size_of(pair.holders, self._width)
        self._is_attention = head_size is not None
        self._size = head_size or 1
        self._count = self._width // self._size
        self._is_fused = len(pair.columns) == 1
        self._key_count = self._count_keys(pair.columns)

        per_key = self._count // self._key_count
        if not self._is_attention:
            self.queries = self.keys = _runs(shard_sizes(self._count, ranks))
        elif self._key_count >= ranks:
            self.keys = _runs(balanced_sizes(self._key_count, ranks))
            self.queries = [range(own.start * per_key, own.stop * per_key) for own in self.keys]
        else:
            sharers = balanced_sizes(ranks, self._key_count)
            self.keys = [range(key, key + 1) for key, count in enumerate(sharers) for _ in range(count)]
            self.queries = _runs([size for count in sharers for size in balanced_sizes(per_key, count)])

    def _count_keys(self, columns: list[nn.Module]) -> int:
        fewest = min(features_of(layer)[1] for layer in columns) // self._size
        if len(columns) == 1:
            count = (fewest - self._count) // 2
        elif len(columns) == 2 and fewest < self._count:  # keys and values are fused
            count = fewest // 2
        else:
            count = fewest
        if self._is_attention and count > 0 and self._count % count == 0:
            return count
        return self._count

    def features(self, count: int, has_sections: bool) -> list[Ranges] | None:
        """Each rank's, of a layer that has `count`."""
        key_width = self._key_count * self._size
        is_grouped = self._key_count < self._count
        if is_grouped and count == key_width:
            sections = [(self.keys, self._key_count)]
        elif is_grouped and count != self._width and count in (2 * key_width, self._width + 2 * key_width):
            sections = [(self.keys, self._key_count)]
            if has_sections:
                sections = [(self.queries, self._count)] * self._is_fused + sections * 2
        elif has_sections and count % self._width == 0:
            sections = [(self.queries, self._count)] * (count // self._width)
        else:
            sections = [(self.queries, self._count)]

        size, rest = divmod(count, sum(heads for _, heads in sections))
        if rest:
            return None
        features: list[Ranges] = [[] for _ in self.queries]
        start = 0
        for of_ranks, heads in sections:
            for ranges, own in zip(features, of_ranks, strict=True):
                ranges.append(range(start + own.start * size, start + own.stop * size))
            start += heads * size
        return features

    def own_counts(self, attributes: dict[str, Any], guess: Guess, rank: int) -> dict[str, int]:
        """The values on a rank of those attributes that seem to count heads or features."""
        queries = len(self.queries[rank])
        keys = len(self.keys[rank])
        counts = {}
        for name, value in attributes.items():
            if type(value) is not int:
                continue
            if guess.reads_heads and self._is_attention:
                if name in _HEAD_COUNTS and value == self._count:
                    counts[name] = queries
                elif name.endswith(("key_value_heads", "kv_heads")) and value == self._key_count:
                    counts[name] = keys
                elif name.endswith(("key_value_groups", "n_rep")) and value == self._count // self._key_count:
                    counts[name] = queries // keys
            if guess.reads_widths and name in _WIDTHS and value == self._width:
                counts[name] = queries * self._size
            if guess.reads_widths and name.endswith("kv_dim") and value == self._key_count * self._size:
                counts[name] = keys * self._size
        return {name: count for name, count in counts.items() if count != attributes[name]}


def _runs(sizes: list[int]) -> list[range]:
    return [range(start, stop) for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
