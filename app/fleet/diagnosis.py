"""What is wrong with a fleet that has just been probed, given its settings."""

from collections.abc import Iterator

from app.fleet.placement import describe_place
from app.protocol.names import is_cloud, parse_name
from app.scheduling.demand import Constraints
from app.scheduling.pool import BackendPool
from app.settings import Settings


def diagnose(pool: BackendPool, settings: Settings) -> Iterator[str]:
    for listed in settings.backends:
        if listed.discover and not any(n.startswith(f"{listed.name}@") for n in pool.backends):
            yield f"{listed.name} has a host name that does not resolve; check its spelling"
    for backend in pool.backends.values():
        if backend.settings.url.is_loopback and backend.settings.url.port == settings.listen.port:
            yield f"{backend.name} is where Corral itself listens; list the Ollama servers instead"
        elif not (backend.is_up_or_asleep or backend.is_paused):
            is_web_port = backend.settings.url.port == 80
            hint = " With http:// the port is 80; Ollama's is :11434" if is_web_port else ""
            yield f"{backend.name} {backend.health.reason}{hint}"
        elif backend.installed is None and backend.health.is_reachable:
            yield f"{backend.name} answers probes, but gives no list of models"
        elif backend.installed and not any(map(backend.may_serve, backend.installed)):
            names = ", ".join(backend.installed)
            yield f"{backend.name} has {names}, but its `models` setting allows none of them"
        for own_name in backend.settings.rename if backend.installed is not None else ():
            if parse_name(backend.settings.rename[own_name]).key not in backend.listed:
                names = ", ".join(each.served_as or each.name for each in backend.listed.values())
                yield f"{backend.name} has no model {own_name} to rename; it has {names or 'none'}"
    is_resting = any(each.is_asleep or each.is_paused for each in pool.backends.values())
    if is_resting or not pool.is_any_up:  # the models that the settings need may well be there
        return

    for user, model, labels, pinned in settings.models_named():
        constraints = Constraints(parse_name(model).key, labels, pinned)
        if not is_cloud(model) and not pool.eligible(constraints, now=0):
            where = describe_place(pinned, labels)
            yield f"{user} needs the model {model}, but no running backend{where} has it"
