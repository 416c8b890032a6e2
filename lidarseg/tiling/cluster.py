"""The executor for Dask distributed. Workers read and write the files themselves, on a shared file system."""

import io
import logging
import os
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from lidarseg.core.errors import FileError, LidarsegError
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.las.reader import LasFile
from lidarseg.io.reading import Reading

T = TypeVar("T")
R = TypeVar("R")

SCHEDULER_TIMEOUT_SECONDS = 15
CLIENT_LOGGER = logging.getLogger("distributed.client")


class DaskExecutor:
    """Runs tasks on the workers of the scheduler at `address`. `reading` says how they convert inputs to LAS."""

    is_local = False

    def __init__(self, address: str, reading: Reading) -> None:
        try:
            import distributed
        except ImportError:
            raise LidarsegError("--scheduler needs Dask; install it with: pip install distributed") from None
        self._address = address
        self._reading = reading
        try:
            self._client = distributed.Client(address, timeout=SCHEDULER_TIMEOUT_SECONDS, set_as_default=False)
            if not self._client.nthreads():
                logger.info(f"Waiting for a worker to join {address}.")
                self._client.wait_for_workers(1)
            self.worker_count = len(self._client.nthreads())
        except (OSError, ValueError) as error:
            raise LidarsegError(f"no Dask scheduler responds at {address} ({error})") from None

    def __enter__(self) -> Self:
        CLIENT_LOGGER.addFilter(_has_no_traceback)
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # the scheduler may be gone, which `map_tasks` has reported if it mattered
            self._client.close()
        CLIENT_LOGGER.removeFilter(_has_no_traceback)

    def map_tasks(
        self,
        task: Callable[[T, ProgressCallback], R],
        arguments: Sequence[T],
        weights: Sequence[int],
        progress: ProgressCallback,
    ) -> list[R]:
        """The scheduler reassigns the tasks of a worker that dies. That is safe, because outputs are atomic."""
        import distributed
        from distributed.client import ClosedClientError

        tables = [_ReferenceTable() for _ in arguments]
        results: dict[int, R] = {}
        try:
            futures = {}
            for index, (table, argument) in enumerate(zip(tables, arguments)):
                remote_task = _RemoteTask.from_call(table, task, argument, self._reading)
                futures[self._client.submit(remote_task, pure=False)] = index
            completed_weight = 0
            for future in distributed.as_completed(futures, loop=self._client.loop):
                index = futures[future]
                results[index] = tables[index].load_object(future.result())
                completed_weight += weights[index]
                progress(completed_weight / max(sum(weights), 1))
        except distributed.KilledWorker:
            raise LidarsegError(
                "a job terminated several workers in turn; give them more memory, then add --resume"
            ) from None
        except (CancelledError, ClosedClientError, OSError):
            raise LidarsegError(
                f"lost the Dask scheduler at {self._address}; restart the cluster, and add --resume to continue"
            ) from None
        return [results[index] for index in range(len(arguments))]


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """The client logs a traceback when it loses the scheduler, which `map_tasks` reports in one line."""
    return not record.exc_info


def _is_converted(value: object) -> bool:
    """Return whether `value` is the LAS copy, in a scratch directory, of an input in another format."""
    return isinstance(value, LasFile) and value.path != Path(value.name).absolute()


class _ReferenceTable:
    """Pickles objects that depend on a machine's scratch directory as indices, which each side resolves for itself."""

    def __init__(self, objects: Sequence[LasFile | Reading] = ()) -> None:
        self.objects = list(objects)

    def dump_object(self, value: Any) -> bytes:
        get_index = self._get_index

        class ReferencePickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                return get_index(value)

        stream = io.BytesIO()
        ReferencePickler(stream).dump(value)
        return stream.getvalue()

    def load_object(self, data: bytes) -> Any:
        objects = self.objects

        class ReferenceUnpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> LasFile | Reading:
                return objects[index]

        return ReferenceUnpickler(io.BytesIO(data)).load()

    def _get_index(self, value: Any) -> int | None:
        if not (isinstance(value, Reading) or _is_converted(value)):
            return None
        for index, known in enumerate(self.objects):
            if known is value:
                return index
        self.objects.append(value)
        return len(self.objects) - 1


@dataclass(frozen=True)
class _ConvertedInput:
    name: str  # the path of the original
    copy_path: Path  # in the client's scratch directory
    pickled_copy: bytes
    input_root: Path | None  # for the file patterns of class maps


@dataclass(frozen=True)
class _RemoteTask:
    """A task and its argument as bytes, so that only a worker, and never the scheduler, opens the input files."""

    pickled_call: bytes
    references: list[_ConvertedInput | Reading]
    reading: Reading
    working_directory: str

    @classmethod
    def from_call(cls, table: _ReferenceTable, task: Callable[..., Any], argument: Any, reading: Reading) -> Self:
        pickled_call = table.dump_object((task, argument))
        references = [
            value
            if isinstance(value, Reading)
            else _ConvertedInput(value.name, value.path, pickle.dumps(value), value.input_root)
            for value in table.objects
        ]
        return cls(pickled_call, references, reading, os.getcwd())

    def __call__(self) -> bytes:
        try:
            os.chdir(self.working_directory)
        except OSError:
            raise LidarsegError(
                f"a worker cannot access {self.working_directory}; workers need a shared file system"
            ) from None
        with CloudStore(_localize_reading(self.reading)) as files:
            table = _ReferenceTable([_resolve_reference(reference, files) for reference in self.references])
            task, argument = table.load_object(self.pickled_call)
            return table.dump_object(task(argument, ignore_progress))


def _localize_reading(reading: Reading) -> Reading:
    """Use the worker's own scratch directory if the client's does not exist on this machine."""
    if reading.scratch and Path(reading.scratch).is_dir():
        return reading
    worker_scratch = os.environ.get("LIDARSEG_SCRATCH")
    return replace(reading, scratch=Path(worker_scratch) if worker_scratch else None)


def _resolve_reference(reference: _ConvertedInput | Reading, files: CloudStore) -> LasFile | Reading:
    if isinstance(reference, Reading):
        return _localize_reading(reference)
    if reference.copy_path.exists():
        return pickle.loads(reference.pickled_copy)
    if not Path(reference.name).exists():
        raise FileError(reference.name, "cannot be read by a worker; save it on the shared file system")
    cloud = files.open_cloud(Path(reference.name))
    cloud.input_root = reference.input_root
    return cloud
