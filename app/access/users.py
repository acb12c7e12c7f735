"""Keeps the number of users' names within a bound, since a client can make them up."""

import time
from collections import defaultdict

MOST_A_DAY = 10_000
OTHERS = "(others)"


class UserNames:
    def __init__(self) -> None:
        self._day = 0
        self._names: defaultdict[str, set[str]] = defaultdict(set)

    def bounded(self, client: str, user: str) -> str:
        """Past the bound, new names share one account."""
        if (day := int(time.time() // 86400)) != self._day:
            self._day = day
            self._names.clear()
        if len(names := self._names[client]) < MOST_A_DAY:
            names.add(user)
        return user if user in names else OTHERS
