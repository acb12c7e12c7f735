"""The fleet's models and version, as one Ollama would list them."""

from collections.abc import Iterable, Mapping

from app.ollama.inventory import Listed, version_order
from app.ollama.names import parse_name
from app.scheduling.backend import Backend
from app.scheduling.roster import Roster
from app.settings import Settings


def installed(roster: Roster, settings: Settings) -> dict[str, Listed]:
    """What can be used now, aliases included, newest first."""
    models = _merge((backend, backend.installed or {}) for backend in roster.backends.values())
    aliases = {}
    for name, alias in settings.aliases.items():
        keys = (parse_name(model).key for model in (alias.target, *alias.fallback))
        if listed := next((models[key] for key in keys if key in models), None):
            aliases[parse_name(name).key] = listed.renamed(name)
    return _latest_first(models | aliases)


def loaded(roster: Roster) -> dict[str, Listed]:
    return _latest_first(_merge((backend, backend.loaded) for backend in roster.backends.values()))


def lowest_version(roster: Roster) -> str | None:
    """Clients choose features by version, and every backend must then have them."""
    versions = [backend.version for backend in roster.backends.values() if backend.version]
    return min(versions, key=version_order, default=None)


def _merge(listings: Iterable[tuple[Backend, Mapping[str, Listed]]]) -> dict[str, Listed]:
    merged: dict[str, Listed] = {}
    for backend, listing in listings:
        for key, listed in listing.items() if backend.health.is_reachable else ():
            is_offered = key in backend.runners or backend.may_serve(key)
            if is_offered and (key not in merged or listed.stamp > merged[key].stamp):
                merged[key] = listed
    return merged


def _latest_first(models: dict[str, Listed]) -> dict[str, Listed]:
    return dict(sorted(models.items(), key=lambda item: -item[1].stamp))
