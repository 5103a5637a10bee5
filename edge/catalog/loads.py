"""Triton's load and unload calls. An ensemble brings its members with it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec import structs

from edge.catalog.reconciler import Reconciler
from edge.catalog.records import ModelRecord
from edge.core.errors import BadRequest, EdgeError, LoadError, ModelNotFound, quoted
from edge.host.logs import log


class Loads:
    """No model's turn is held while another's is waited for, so ensembles that name each other cannot deadlock."""

    def __init__(self, reconciler: Reconciler) -> None:
        self._reconciler = reconciler

    async def load(self, name: str, config_json: str | None, force: bool) -> None:
        """After an EdgeError, the members that were loaded for it have been unloaded again."""
        added: list[str] = []
        try:
            await self._load_with_members([name], config_json, force, added, set())
        except EdgeError:
            with suppress(EdgeError):
                await self._release(added)
            raise

    async def unload(self, name: str, with_members: bool) -> None:
        members = await self._reconciler.edit(name, partial(self._unload, name), cancels_loads=True)
        if with_members:
            await self._release(members)

    async def _load_with_members(
        self, path: list[str], config_json: str | None, force: bool, added: list[str], seen: set[str]
    ) -> None:
        """`path` leads from the model that was asked for to this one."""
        reconciler, name = self._reconciler, path[-1]
        seen.add(name)
        load = partial(self._load, name, config_json, force, added if len(path) > 1 else None)
        if not (members := await reconciler.edit(name, partial(load, has_members_loaded=False))):
            return
        try:
            async with reconciler.interruptions.allowed(name):
                for member in members:
                    if member in path:
                        raise LoadError(f"circular dependency between ensembles: {' -> '.join([*path, member])}")
                    # The ensemble's own check names one that is missing.
                    with suppress(ModelNotFound):
                        if member not in seen:
                            await self._load_with_members([*path, member], None, force, added, seen)
        except (LoadError, BadRequest) as error:
            problem = f"ensemble '{name}' contains models that are not available: {error}"
            reconciler.report_failure(name, problem)
            raise BadRequest(f"failed to load '{name}': {problem}") from None
        await reconciler.edit(name, partial(load, has_members_loaded=True))

    async def _load(
        self, name: str, config_json: str | None, force: bool, added: list[str] | None, *, has_members_loaded: bool
    ) -> list[str]:
        """Returns the members that must be loaded first, if there are any. A member is given `added`, to join."""
        reconciler = self._reconciler
        listed, old = (await reconciler.listed()).get(name), reconciler.records.get(name)
        served, choices = old if old and not old.unloaded else None, reconciler.state.choices(name)
        if served and added is not None:
            # It follows its files, and keeps what calls of its own have given it.
            record = structs.replace(served, listed=served.listed and listed)
        else:
            choices = structs.replace(choices, withdrawn=False, unregistered_versions=frozenset())
            record = ModelRecord(
                name=name,
                listed=listed,
                config_json=config_json,
                at_start=bool(served and served.at_start),
                is_only_a_member=added is not None,
            )
        if record.listed is None and not choices.registered:
            raise ModelNotFound(f"failed to load {quoted(name)}, failed to poll from model repository")
        record = await asyncio.to_thread(reconciler.reader.read, record, choices)
        try:
            if record.problem:
                raise LoadError(record.problem)
            if record.members and not has_members_loaded:
                return record.members
            await reconciler.apply(record, choices, retry_failed=True, force=force)
            if added is not None and not served:
                added.append(name)
            # Those that are unchanged were kept, and may still be on their first load.
            async with reconciler.interruptions.allowed(name):
                for version in reconciler.engine.versions(name):
                    await reconciler.engine.describe(name, version)
        except LoadError as error:
            reconciler.report_failure(name, str(error))
            # As in Triton, an ensemble that does not fit its members is a bad request.
            kind = BadRequest if (config_json is not None if record.problem else record.members) else LoadError
            raise kind(f"failed to load '{name}': {error}") from None
        reconciler.forget_failures([name])
        log.info("%s is loaded", name)
        return []

    async def _unload(self, name: str) -> list[str]:
        """Returns the members that it had."""
        reconciler = self._reconciler
        reconciler.forget_failures([name])
        if (record := reconciler.records.get(name)) is None or record.unloaded:
            return []
        await reconciler.apply(structs.replace(record, unloaded=True), reconciler.state.choices(name))
        log.info("%s is unloaded", name)
        return record.members

    async def _release(self, names: Sequence[str]) -> None:
        """Unloads those that were loaded only as members, and are in no ensemble that is still served."""
        for name in names:
            await self._release(await self._reconciler.edit(name, partial(self._unload_if_unused, name)))

    async def _unload_if_unused(self, name: str) -> list[str]:
        records = self._reconciler.records
        is_used = any(name in each.members for each in records.values() if not each.unloaded)
        if is_used or name not in records or not records[name].is_only_a_member:
            return []
        return await self._unload(name)
