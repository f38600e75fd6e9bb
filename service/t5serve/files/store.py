"""The job's results on disk: find those that are there, save new ones, and put the whole output in place."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from t5serve.files.records import ChunkResult
from t5serve.files.results import FORMAT_VERSION, EncodeConfig, StoredResult
from t5serve.files.state import Identity, JobState
from t5serve.files.writers.writer import Conflict, LocatedResult, Writer

# What may happen to the results that are there: all must stay, those of other records may go, or all go.
Mode = Literal["resume", "update", "overwrite"]


class ResultStore:
    def __init__(self, writer: Writer, config: EncodeConfig, other_fingerprints: tuple[str, ...]) -> None:
        """`other_fingerprints` are known to stand for the config's model too."""
        self._writer = writer
        self._workspace = writer.workspace
        self._index = writer.index
        self._config = config
        self._accepted = replace(config, migrated_from=config.migrated_from + other_fingerprints)
        self._is_up_to_date = False
        identity = Identity(input_checksum=self._index.input_checksum, **vars(config))
        earlier = self._workspace.earlier_state
        self.state = JobState(format_version=FORMAT_VERSION, identity=identity, format_1=earlier and earlier.format_1)

    def open(self, mode: Mode) -> None:
        """Find the results that this job can use, and list the records that have none."""
        if mode == "overwrite":
            self._resume_or_discard()
        else:
            self._reuse(mode)
        totals = self._index.entry_totals()
        self.state.written = totals.num_entries
        self.state.truncated = totals.num_truncated
        self.state.rejected = self._index.num_items - totals.num_entries - self._index.list_pending()
        self._workspace.write_unfinished(self.state)

    def stage(self, chunk: ChunkResult) -> list[LocatedResult]:
        """Put a chunk's results on disk. This leaves the index alone, so another thread may call it."""
        results = [StoredResult.of(record, output, self._config) for record, output in chunk.encoded]
        staged = self._writer.stage(results)
        self.state.written += len(results)
        self.state.truncated += sum(result.output.truncated for result in results)
        self.state.rejected += len(chunk.rejects)
        self._workspace.write_unfinished(self.state)
        return staged

    def add_staged(self, staged: list[LocatedResult]) -> None:
        for location, result in staged:
            self._index.add_result(result, location, is_staged=True)
            self._is_up_to_date = False

    def finish(self, advance: Callable[[], None]) -> bool:
        """Write the output, and return whether it has changed. After a kill at any step, the next run finishes."""
        workspace = self._workspace
        has_changed = not self._is_up_to_date
        if has_changed:
            self._writer.assemble(self._config, advance)
            workspace.write_unfinished(self.state)  # with the new output's checksum
        workspace.write_rejects(self._index.rejects(), self.state)
        if has_changed:
            self._writer.publish()
        is_older_job = workspace.finished is not None and workspace.finished.format_version < FORMAT_VERSION
        if has_changed or not is_older_job:
            workspace.write_finished(self.state)
        self._writer.discard_staged()
        workspace.discard_unfinished()
        return has_changed

    def _resume_or_discard(self) -> None:
        unfinished, identity = self._workspace.unfinished, self.state.identity
        if unfinished and self._has_same_input() and unfinished.identity.options == identity.options:
            try:
                return self._reuse("resume")
            except Conflict:
                self._index.forget_results()
        self._writer.check_overwritable()
        self.state.format_1 = None
        self._workspace.write_unfinished(self.state)
        self._workspace.discard_finished()
        self._writer.discard_staged()
        self._writer.discard_output()

    def _reuse(self, mode: Mode) -> None:
        num_in_output = num_staged = 0
        needs_new_labels = False
        for location, result in self._writer.read_output():
            self._add(result, location, is_staged=False)
            num_in_output += 1
            needs_new_labels |= self._needs_new_labels(result.config, mode)
        for location, result in self._writer.read_staged():
            self._add(result, location, is_staged=True)
            num_staged += 1

        if self._has_same_input():
            self._is_up_to_date = self._is_finished(num_in_output) and not needs_new_labels
        elif mode != "update" and (num_in_output or num_staged):
            raise Conflict(
                f"{self._writer.path} was begun with another input, or its job's state is gone. To encode only what "
                "is new or changed, and drop what is gone, add --update. To discard all that work, add --overwrite."
            )

    def _add(self, result: StoredResult, location: str, is_staged: bool) -> None:
        if difference := self._accepted.difference_from(result.config):
            raise Conflict(
                f"{self._writer.path} was begun with {difference}. "
                "To discard that work, add --overwrite. To keep it, choose another --output."
            )
        if result.text_checksum:  # a migrated result's text may be unknown
            can_stay = not is_staged and not self._writer.COPIES_RESULTS
            name_key = self._writer.name_key(location) if can_stay else None
            self._index.add_result(result, location, is_staged, name_key)

    def _needs_new_labels(self, stored: EncodeConfig, mode: Mode) -> bool:
        """Only --update rewrites an output just to give it today's format and fingerprint."""
        if mode == "update":
            return stored != self._config
        return stored.options != self._config.options or stored.kept_columns != self._config.kept_columns

    def _has_same_input(self) -> bool:
        """An unfinished job was allowed to drop records when it began. A finished output may have been swapped."""
        earlier = self._workspace.earlier_state
        if earlier is None or earlier.identity.input_checksum != self._index.input_checksum:
            return False
        return self._workspace.unfinished is not None or not self._index.output_has_other_records()

    def _is_finished(self, num_in_output: int) -> bool:
        """Whether the output holds all that the finished job wrote."""
        finished = self._workspace.finished
        if finished is None or self._workspace.unfinished is not None or not self._writer.path.exists():
            return False
        return finished.written == num_in_output == self._index.entry_totals().num_entries
