"""`corral backup`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.common import Config, fail, printable, run_async

if TYPE_CHECKING:
    from app.settings import Settings


def backup(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="It is made if need be.")],
    config: Config = None,
) -> None:
    """Copy the stored keys, usage and conversations, while Corral runs or not."""
    from app.settings import SettingsError, load_settings

    try:
        settings = load_settings(config)
    except SettingsError as error:
        fail(error, 2)
    if settings.cluster.url:
        fail("replicas keep their data in the store at cluster.url; use `valkey-cli --rdb FILE`")
    try:
        problems = run_async(_back_up(settings, folder.expanduser()))
    except OSError as error:
        fail(printable(f"{error.filename}: {error.strerror}"))
    if problems:
        fail(printable("\ncorral: ".join(problems)))


async def _back_up(settings: "Settings", folder: Path) -> list[str]:
    """One file that cannot be copied does not stop the other. Returns what went wrong."""
    from app.access.keys import marker_beside
    from app.features.conversations.sqlite import SqliteStore
    from app.protocol.errors import ApiError
    from app.storage.sqlite import SqliteState

    state, conversations = settings.state.file, settings.conversations.file
    stores: dict[Path, SqliteState | SqliteStore] = {
        folder / "state.db": SqliteState(state),
        folder / "conversations.db": SqliteStore(conversations),
    }
    if {state.resolve(), conversations.resolve()} & {each.resolve() for each in stores}:
        return [f"{folder} holds the files that Corral uses; choose another folder"]
    if not (state.exists() or conversations.exists()):
        return [f"there is neither {state} nor {conversations}; use Corral's own user and --config"]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # noqa: ASYNC240
    problems = []
    for target, store in stores.items():
        try:
            is_copied = await store.back_up(target)
            typer.echo(printable(f"Wrote {target}" if is_copied else f"There is no {target.name}."))
        except ApiError as error:
            problems.append(str(error))
        await store.close()
    if marker_beside(state).exists():
        problems += [] if state.exists() else [f"{state} had keys, and is missing"]
        marker_beside(folder / "state.db").touch(mode=0o600)
    return problems
