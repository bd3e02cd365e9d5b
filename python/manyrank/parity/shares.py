"""Finds the data-parallel shares in a run's tapes, and compares them with the reference's."""

from collections import Counter
from collections.abc import Mapping, Sequence

from manyrank.parity.tape import GENERATORS, Datum, Key, Tape

DIGEST_MODULUS = 2**64


class Shares:
    """Ranks that were given the same data all along have one share, as in tensor parallelism."""

    def __init__(self, tapes: Sequence[Tape]) -> None:
        self._tapes = tapes
        self._repeated: set[Key] = set()
        self._keys = [set(tape.all_keys()) for tape in tapes]
        self.keys = list(dict.fromkeys(key for tape in tapes for key in tape.all_keys()))
        batches = self._batches = [key for key in self.keys if self._is_batch(key)]
        states = [key for key in self.keys if key.path == GENERATORS]
        # The first batch that enters the first stage.
        self.leader = next(iter(batches or states), None)
        self._first_stage = self._holders(self.leader) if self.leader else []
        self._places = self._distinct(self._first_stage, batches) if batches else None
        if self._places is None:
            self._places = list(range(len(self._first_stage)))

    def __len__(self) -> int:
        return max(len(self._places or ()), 1)

    @property
    def is_pure(self) -> bool:
        """Whether each rank has a share of its own, and so all of the model."""
        return len(self) == len(self._tapes)

    @property
    def iterations(self) -> int:
        return max((len(tape.iterations) for tape in self._tapes), default=0)

    def of(self, key: Key, iteration: int) -> list[list[Datum]] | None:
        """Each share's data of that key. None if the ranks that have them cannot be told apart."""
        holders = self._holders(key)
        if set(self._first_stage) <= set(holders):
            holders = self._first_stage
        if len(holders) == len(self._first_stage) and self._places:
            ranks = [holders[place] for place in self._places]
        else:
            places = self._distinct(holders, [key]) or []
            if len(places) != len(self):
                # A divisor may be equal in all shares. The labels of its ranks tell them apart.
                places = self._distinct(holders, self._batches_of(holders) or [key]) or []
            ranks = [holders[place] for place in places]
        if len(ranks) != len(self):
            return None
        return [self._data(rank, key, iteration) for rank in ranks]

    def take_stages_for_one(self, whole: "Shares", keys: Mapping[Key, Key]) -> None:
        """Each stage on a rank may be given what the whole model is given once, such as a mask."""
        for key, own in keys.items():
            if len({one.module for one in whole.everyones(key, 0)}) == 1:
                self._repeated.add(own)

    def first_share(self) -> list[int]:
        """The ranks that were given the same leading batches as the first."""
        assert self.leader is not None
        series = {
            rank: [one.digest for one in self._tapes[rank].series(self.leader)]
            for rank in self._first_stage
        }
        return [rank for rank, digests in series.items() if digests == series[self._first_stage[0]]]

    def everyones(self, key: Key, iteration: int) -> list[Datum]:
        return [one for rank in self._holders(key) for one in self._data(rank, key, iteration)]

    def _data(self, rank: int, key: Key, iteration: int) -> list[Datum]:
        iterations = self._tapes[rank].iterations
        data = iterations[iteration].data.get(key, []) if iteration < len(iterations) else []
        return [one for one in data if key not in self._repeated or one.module == data[0].module]

    def _holders(self, key: Key) -> list[int]:
        return [rank for rank, keys in enumerate(self._keys) if key in keys]

    def _batches_of(self, ranks: list[int]) -> list[Key]:
        """The keys of the batches that all of these ranks have."""
        return [key for key in self._batches if all(key in self._keys[rank] for rank in ranks)]

    def _is_batch(self, key: Key) -> bool:
        return next(self._tapes[self._holders(key)[0]].series(key)).is_batch

    def _distinct(self, ranks: list[int], keys: Sequence[Key]) -> list[int] | None:
        """The first place in `ranks` of each share. None if they have unequal numbers of ranks."""
        inputs = [key for key in keys if key.is_input or key == self.leader] or keys

        def identities(keys: Sequence[Key]) -> list[tuple[int, ...]]:
            series = (
                [one for key in keys for one in self._tapes[rank].series(key)] for rank in ranks
            )
            return [
                tuple(one.digest for one in data if one.key in inputs or one.is_drawn)
                for data in series
            ]

        found = identities(inputs)
        if len(set(found)) == 1:
            found = identities(keys)
        if len(set(Counter(found).values())) > 1:
            return None
        return [found.index(one) for one in dict.fromkeys(found)]


def counterparts(ours: Shares, theirs: Shares) -> dict[Key, Key]:
    """The ranks' key for each of the reference's. A stage may be called in another way."""
    found = {key: key for key in theirs.keys if key in ours.keys}
    spare = [key for key in ours.keys if key not in found]
    for key in theirs.keys:
        alike = (
            one
            for one in spare
            if (one.dtype, one.dims, one.path == GENERATORS)
            == (key.dtype, key.dims, key.path == GENERATORS)
        )
        if (
            key not in found
            and (key.dims or key.path == GENERATORS)
            and (match := next(alike, None))
        ):
            found[key] = match
            spare.remove(match)
    return found


def has_same_batches(ours: Shares, theirs: Shares, key: Key, our_key: Key) -> bool:
    """Whether the ranks were given the reference's samples, or have lost some of them."""
    for iteration in range(min(ours.iterations, theirs.iterations)):
        expected = [one for share in theirs.of(key, iteration) or () for one in share]
        given = [one for share in ours.of(our_key, iteration) or () for one in share]
        if given and _joint_digest(given) == _joint_digest(expected):
            continue
        given = ours.everyones(our_key, iteration)
        if {one.digest for one in given} == {one.digest for one in expected} and len(given) >= len(
            expected
        ):
            continue
        rows, expected_rows = _rows(given), _rows(expected)
        if not rows or len(expected_rows) > len(rows) or not set(rows) <= set(expected_rows):
            return False
        # Labels of a few classes that each rank draws for itself are among the reference's too.
        is_ambiguous = expected[0].is_drawn and len(set(expected_rows)) < len(expected_rows)
        if is_ambiguous and not all(_is_slice(one.rows, expected_rows) for one in given):
            return False
    return True


def misuses_batch(ours: Shares, theirs: Shares, keys: Mapping[Key, Key]) -> bool:
    """For ranks that have the reference's inputs: whether they lose or mix up labels or samples."""
    assert theirs.leader is not None
    for iteration in range(min(ours.iterations, theirs.iterations)):
        expected = {key: _rows(theirs.everyones(key, iteration)) for key in keys}
        given = {key: _rows(ours.everyones(own, iteration)) for key, own in keys.items()}
        for key in keys:
            if not given[key] or not set(given[key]) <= set(expected[key]):
                continue
            sides = [(side[theirs.leader], side[key]) for side in (given, expected)]
            if all(len(inputs) == len(labels) for inputs, labels in sides):
                pairs, expected_pairs = (set(zip(*side, strict=True)) for side in sides)
                if pairs != expected_pairs:
                    return True
            elif set(given[key]) != set(expected[key]):
                return True
    return False


def _rows(data: Sequence[Datum]) -> list[int]:
    return [row for one in data for row in one.rows]


def _is_slice(part: Sequence[int], whole: list[int]) -> bool:
    """As a chunk is, or what a DistributedSampler takes."""
    size, count = len(part), max(len(whole) // len(part), 1)
    return any(list(part) in (whole[at * size :][:size], whole[at::count]) for at in range(count))


def _joint_digest(data: Sequence[Datum]) -> int:
    return sum(one.unordered_digest for one in data) % DIGEST_MODULUS
