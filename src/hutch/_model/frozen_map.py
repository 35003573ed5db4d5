"""A read-only mapping that, unlike `types.MappingProxyType`, can be hashed and pickled."""

from collections.abc import ItemsView, Iterator, Mapping


class FrozenMap(Mapping[str, str]):
    def __init__(self, entries: Mapping[str, str]) -> None:
        self._entries = dict(entries)

    def __getitem__(self, key: str) -> str:
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def items(self) -> ItemsView[str, str]:
        return self._entries.items()  # the inherited one makes two calls for each entry

    def __hash__(self) -> int:
        return hash(frozenset(self._entries.items()))

    def __repr__(self) -> str:
        return repr(self._entries)
