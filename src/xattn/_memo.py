"""Answers that are kept, since every layer of a model asks the same questions."""

from typing import TypeVar

T = TypeVar("T")

_MOST_ANSWERS = 256


class Memo(dict[object, T]):
    """A dict that starts afresh when it is full. It must hold no array."""

    def keep(self, key: object, answer: T) -> T:
        if len(self) >= _MOST_ANSWERS:
            self.clear()
        self[key] = answer
        return answer
