"""Limits extra work to a share of the ordinary work, as Tower's retry budget does."""


class Budget:
    def __init__(self, share: float, most: float, per_second: float = 0):
        self._share, self._most, self._per_second = share, most, per_second
        self._balance, self._updated = most, 0.0

    def earn(self) -> None:
        self._balance += self._share

    def spend(self, now: float) -> bool:
        self._balance = min(self._balance + (now - self._updated) * self._per_second, self._most)
        self._updated = now
        if has_enough := self._balance >= 1:
            self._balance -= 1
        return has_enough
