"""Answers that are kept, since every layer of a model asks the same questions."""

from typing import TypeVar

T = TypeVar("T")


class Memo(dict[object, T]):
    """A dict that starts afresh when it is full. It must hold none of the user's arrays."""

    def __init__(self, most: int = 256) -> None:
        self.most = most

    def keep(self, key: object, answer: T) -> T:
        if len(self) >= self.most:
            self.clear()
        self[key] = answer
        return answer
