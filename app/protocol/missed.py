"""A change to the fleet's models that one backend was not there for."""

from msgspec import Struct


class Missed(Struct, frozen=True, omit_defaults=True):
    """The net result of all such changes to one model. Its fields are part of the stored format."""

    digest: str | None = None
    """The version that the backend should have. None if the model was deleted."""
    outdated: tuple[str, ...] = ()
    """The versions that were replaced or deleted. Any other is someone's own, and is left alone."""
    pull: str | None = None
    """If it was a pull, its request, for when no other backend can give a copy."""

    def deletes(self, digest: str) -> bool:
        return self.digest is None and digest in self.outdated

    def replaces(self, digest: str) -> bool:
        return self.digest not in (None, digest) and digest in self.outdated


MissedChanges = dict[tuple[str, str], Missed]
"""By machine and model. Earlier releases stored the backend's name in place of its machine."""
