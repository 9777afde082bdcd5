"""Scoring on other processes or machines. A task carries all that it needs, so no disk is shared."""

import hashlib
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from joblib import Parallel, delayed, parallel_config

from qsurgeon.errors import CheckFailed, Refused
from qsurgeon.graph.ir import Graph
from qsurgeon.graph.model import Model
from qsurgeon.graph.proto import to_proto
from qsurgeon.graph.runtime import Tensors
from qsurgeon.parallel import WORKERS
from qsurgeon.progress import track
from qsurgeon.scoring.judge import Judge, Runner, Shard
from qsurgeon.scoring.score import Score
from qsurgeon.tflite.run import deployed

SHARD_BYTES = 32 << 20
CONNECT_SECONDS = 10

# Loading a file costs as much as running several samples, so a worker keeps the last one.
_loaded: dict[str, Runner] = {}


@dataclass(frozen=True)
class Converted:
    """A .tflite and the tail that follows it."""

    content: bytes
    tail: Graph
    digest: str

    @classmethod
    def of(cls, content: bytes, model: Model) -> "Converted":
        tail = to_proto(model.tail).SerializeToString()
        return cls(content, model.tail, hashlib.sha256(content + tail).hexdigest())

    def runner(self) -> Runner:
        if (runner := _loaded.get(self.digest)) is None:
            _loaded.clear()
            ends = self.tail.extract(self.tail.inputs)  # stands for the body, which need not travel
            runner = _loaded[self.digest] = deployed(self.content, Model(ends, self.tail))
        return runner


@dataclass(frozen=True)
class Task:
    """One object rather than arguments, which joblib would store on one Dask worker, and lose with it."""

    file: Converted
    shard: Shard

    def __call__(self) -> list[Tensors]:
        return self.shard.measure(self.file.runner())


def score_on_workers(judge: Judge, file: Converted, label: str, client: Any = None) -> Score:
    """What `judge.score` gives, from local processes or from the cluster of a Dask `client`."""
    backend: dict[str, Any] = {"backend": "dask", "client": client} if client else {"backend": "loky"}
    workers = max(2, sum(client.nthreads().values())) if client else WORKERS
    count, first = len(judge.samples), judge.shard(range(1))
    arrays = [*first.samples.read(first.samples.entries[0].position).values(), *first.truths[0].values()]
    step = max(1, min(SHARD_BYTES // sum(a.nbytes for a in arrays), -(-count // (4 * workers))))
    tasks = (Task(file, judge.shard(range(at, min(at + step, count)))) for at in range(0, count, step))
    with parallel_config(**backend):
        run = Parallel(
            workers, batch_size=1, pre_dispatch=workers + 2, max_nbytes=None, return_as="generator"
        )
        records = (record for found in run(delayed(task)() for task in tasks) for record in found)
        try:
            return judge.total(list(track(records, label, count)))
        except BrokenProcessPool as error:
            raise CheckFailed(
                "A scoring process died, perhaps for lack of memory. Run the same command again to resume."
            ) from error
        except TimeoutError as error:
            raise Refused("The Dask cluster has no workers. Start some, then run again to resume.") from error


@contextmanager
def cluster(scheduler: str | None) -> Iterator[Any]:
    """A client of the Dask scheduler at this address; None for no address."""
    if scheduler is None:
        yield None
        return
    try:
        import dask
        from distributed import Client
    except ImportError as error:
        raise Refused("--scheduler needs Dask. Install qsurgeon[dask], here and on the workers.") from error
    with ExitStack() as stack:
        # Tasks are large on purpose: the scheduler can then give a lost one to another worker.
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "4GB"}))
        try:
            client = stack.enter_context(Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False))
        except (OSError, ValueError) as error:
            raise Refused(
                f"No Dask scheduler answers at '{scheduler}': {error}. Give its address, as in "
                "tcp://HOST:8786, or leave out --scheduler to work on this machine."
            ) from error
        yield client
