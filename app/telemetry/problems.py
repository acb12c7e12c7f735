"""Problems that last: each is logged when it begins, and stays in status until it ends."""

import logging
from collections.abc import Hashable

from app.telemetry.logs import log


class Problems(dict[Hashable, str]):
    """Their texts, by subject. An owner with only one subject leaves it out."""

    def __init__(self, level: int = logging.WARNING, log_format: str = "%s"):
        self._level, self._log_format = level, log_format

    def met(self, text: str, subject: Hashable = "") -> None:
        if self.get(subject) != text:
            log.log(self._level, self._log_format, text)
        self[subject] = text

    def ended(self, subject: Hashable = "") -> None:
        self.pop(subject, None)
