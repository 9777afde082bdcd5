"""Measuring many recipes for one model, so that an interrupted run loses only the one in hand."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from qsurgeon.commands.artifacts import versions
from qsurgeon.commands.job import Measurement
from qsurgeon.data.samples import Samples
from qsurgeon.errors import Refused
from qsurgeon.output import write_file
from qsurgeon.passes import Pass
from qsurgeon.pipeline import Pipeline
from qsurgeon.recipe import Recipe
from qsurgeon.scoring.judge import Judge
from qsurgeon.scoring.workers import Converted, cluster, score_on_workers
from qsurgeon.tflite.run import latency, operator_counts

STATE = "sweep.json"


@dataclass(frozen=True)
class Variant(Measurement):
    """A recipe, and what its real .tflite showed."""

    name: str
    passes: tuple[Pass, ...]
    digest: str
    """Equal for variants whose files are."""

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "passes": Recipe(self.passes).to_dict()["passes"],
            "score": self.score.value,
            "size": self.size,
            "latency_ms": self.latency,
            "operators": self.operators,
        }


class State(BaseModel):
    """The content of sweep.json."""

    qsurgeon_sweep: dict[str, tuple[str, Measurement]]
    """The digest and the measurement of each finished variant, by a hash of all that they depend on."""


class Sweep:
    """Passes run here, so that recipes share prefixes and statistics. Scoring goes to the workers."""

    def __init__(self, folder: str | Path | None, client: Any = None) -> None:
        self._client, self._versions = client, versions()
        self._path = None if folder is None else Path(folder) / STATE
        self._done: dict[str, tuple[str, Measurement]] = {}
        self._by_file: dict[tuple[Judge, str], Measurement] = {}
        if self._path and self._path.exists():
            try:
                self._done = State.model_validate(json.loads(self._path.read_bytes())).qsurgeon_sweep
            except (OSError, ValueError, ValidationError) as error:
                raise Refused(
                    f"'{self._path}' is not the state of an interrupted sweep. "
                    "Move it away, or choose another folder with -o."
                ) from error

    def measure(self, name: str, passes: Sequence[Pass], pipeline: Pipeline, judge: Judge) -> Variant:
        key = self._key(passes, pipeline, judge)
        if key not in self._done:
            self._done[key] = self._run(name, passes, pipeline, judge)
            if self._path:
                done = {key: (digest, asdict(found)) for key, (digest, found) in self._done.items()}
                write_file(self._path, json.dumps({"qsurgeon_sweep": done}).encode(), replace=True)
        digest, found = self._done[key]
        found = self._by_file.setdefault((judge, digest), found)
        return Variant(**vars(found), name=name, passes=tuple(passes), digest=digest)

    def forget(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)

    def _run(
        self, name: str, passes: Sequence[Pass], pipeline: Pipeline, judge: Judge
    ) -> tuple[str, Measurement]:
        step = pipeline.outcome(passes)
        file = Converted.of(pipeline.convert(step, check=True), step.model)
        if known := self._by_file.get((judge, file.digest)):
            return file.digest, known
        score = score_on_workers(judge, file, f"Scoring {name}", self._client)
        content = file.content
        return file.digest, Measurement(score, len(content), latency(content), operator_counts(content))

    def _key(self, passes: Sequence[Pass], pipeline: Pipeline, judge: Judge) -> str:
        body = pipeline.intake.model.body
        facts = (
            self._versions,
            (pipeline.intake.sha256, [body.shape(name) for name in body.inputs]),
            (pipeline.format, pipeline.io, pipeline.target, Samples.of(pipeline.samples).digest),
            [(type(rewrite), vars(rewrite)) for rewrite in passes],
            judge.fingerprint,
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()


@contextmanager
def sweeping(folder: str | Path | None, scheduler: str | None) -> Iterator[Sweep]:
    """A sweep whose state stays in `folder` unless the block runs to its end."""
    with cluster(scheduler) as client:
        sweep = Sweep(folder, client)
        yield sweep
        sweep.forget()
