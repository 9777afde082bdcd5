"""Scoring on other processes or machines. A task carries all that it needs, so no disk is shared."""

import hashlib
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from pickle import PicklingError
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
SHARD_SECONDS = 600
"""joblib would wait for ever for a task that Dask has given up on."""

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


@dataclass(frozen=True, eq=False)
class Task:
    """One object rather than arguments, which joblib would store on one Dask worker, and lose with it."""

    file: Converted
    shard: Shard

    def __call__(self) -> list[Tensors]:
        return self.shard.measure(self.file.runner())


def score_on_workers(judge: Judge, file: Converted, label: str, client: Any = None) -> Score:
    """What `judge.score` gives, from local processes or from the cluster of a Dask `client`."""
    count, first = len(judge.samples), judge.shard(range(1))
    workers = _ready_threads(client, first) if client else WORKERS
    arrays = [*first.samples.read(first.samples.entries[0].position).values(), *first.truths[0].values()]
    step = max(1, min(SHARD_BYTES // sum(a.nbytes for a in arrays), -(-count // (4 * workers))))
    tasks = (Task(file, judge.shard(range(at, min(at + step, count)))) for at in range(0, count, step))
    with parallel_config("dask", client=client) if client else parallel_config("loky", max_nbytes=None):
        patience = SHARD_SECONDS if client and workers > 1 else None
        run = Parallel(
            workers, batch_size=1, pre_dispatch=workers + 2, timeout=patience, return_as="generator"
        )
        try:
            results = run(delayed(task)() for task in tasks)
            return judge.total(list(track(chain.from_iterable(results), label, count)))
        except (BrokenProcessPool, TimeoutError) as error:
            raise CheckFailed(
                "The scoring workers died or stopped answering, perhaps for lack of memory. "
                "Run the same command again to resume."
            ) from error
        except PicklingError as error:
            raise Refused(
                "The task's function cannot be sent to another process. Use one that holds no open file, "
                "lock or session."
            ) from error


def _ready_threads(client: Any, shard: Shard) -> int:
    """Try the workers now, since joblib does not report a task that cannot be sent or loaded."""
    try:
        client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        found = client.run(_version, shard)
    except Exception as error:
        raise Refused(
            f"The Dask cluster cannot take the work: {error!r}. It needs running workers, each with "
            "qsurgeon and any module that the task's functions come from."
        ) from error
    if others := set(found.values()) - {_version(shard)}:
        raise Refused(f"A Dask worker has qsurgeon {others.pop()}. Install {_version(shard)} on all of them.")
    return sum(client.nthreads().values())


def _version(shard: Shard) -> str:
    return version("qsurgeon")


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
