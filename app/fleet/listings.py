"""The fleet's models and version, as one Ollama would list them."""

from collections.abc import Iterable, Mapping

from app.protocol.inventory import ModelInfo, version_order
from app.protocol.names import is_temporary, parse_name
from app.protocol.servers import ServerInfo
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend
from app.settings import Settings

_TRANSLATED_AS = "0.24.0"
"""The version of Ollama's API that Corral gives to other kinds of server."""


def installed(pool: BackendPool, settings: Settings) -> dict[str, ModelInfo]:
    """What can be used now, aliases included, newest first."""
    usable = (e for e in pool.backends.values() if e.is_up_or_asleep)
    models = _merge((backend, backend.installed or {}) for backend in usable)
    aliases = {}
    for name, alias in settings.named_aliases.items():
        keys = (parse_name(model).key for model in (alias.target, *alias.fallback))
        if info := next((models[key] for key in keys if key in models), None):
            aliases[parse_name(name).key] = info.renamed(name)
    return _latest_first(models | aliases)


def loaded(pool: BackendPool) -> dict[str, ModelInfo]:
    models = _merge((e, e.loaded) for e in pool.backends.values() if e.health.is_reachable)
    return _latest_first({key: info for key, info in models.items() if not is_temporary(key)})


def lowest_version(pool: BackendPool) -> str | None:
    """Clients choose features by version, and every backend must then have them."""
    known = [each for each in pool.backends.values() if each.server != ServerInfo()]
    usable = [each for each in known if each.is_up_or_asleep]
    servers = [each.server for each in usable or known]
    versions = [each.version for each in servers if each.is_ollama]
    if servers and not versions:
        return _TRANSLATED_AS
    releases = [each for each in versions if any(version_order(each))]  # not builds from source
    return min(releases or versions, key=version_order, default=None)


def _merge(listings: Iterable[tuple[Backend, Mapping[str, ModelInfo]]]) -> dict[str, ModelInfo]:
    merged: dict[str, ModelInfo] = {}
    for backend, listing in listings:
        for key, info in listing.items():
            if key in backend.runners or backend.may_serve(key):
                other = merged.get(key, info)
                newer, older = (info, other) if info.stamp > other.stamp else (other, info)
                merged[key] = newer if newer.entry == older.entry else newer.completed_by(older)
    return merged


def _latest_first(models: dict[str, ModelInfo]) -> dict[str, ModelInfo]:
    return dict(sorted(models.items(), key=lambda item: -item[1].stamp))
