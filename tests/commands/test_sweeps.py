import json
import os
import socket
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pytest
from helpers import parse

import qsurgeon
from qsurgeon.commands import search as searching
from qsurgeon.commands import sweep
from qsurgeon.commands.edits import edits
from qsurgeon.errors import Refused
from qsurgeon.passes import Outcome, Pass
from qsurgeon.recipe import load_recipe
from qsurgeon.scoring import workers
from qsurgeon.scoring.tasks import TaskSpec

MODEL = parse(
    """
    head (float[1,3,8,8] x) => (float[1,6,8,8] y) {
        a = Conv(x, wa)
        s = Sigmoid(a)
        boxes = Mul(s, size)
        b = Conv(x, wb)
        scores = Sigmoid(b)
        y = Concat<axis=1>(boxes, scores)
    }
    """,
    wa=(4, 3, 1, 1),
    wb=(2, 3, 1, 1),
    size=np.array(640.0),
)
VALUES = np.random.default_rng(0).normal(size=(48, 3, 8, 8)).astype(np.float32)
DATA = {"calib": VALUES[:24], "eval": VALUES[24:]}
RECIPES = {"plain": [], "split": ["split_concat"], "detached": ["detach_decode"]}


def numbers(result):
    return [(variant.name, variant.score, variant.size) for variant in result.variants], result.pairs


@pytest.fixture
def scored(monkeypatch):
    """The label of each scoring run, which stays in this process."""
    labels, score = [], sweep.score_on_workers
    monkeypatch.setattr(workers, "WORKERS", 1)
    monkeypatch.setattr(sweep, "score_on_workers", lambda *args: labels.append(args[2]) or score(*args))
    return labels


def test_a_recipe_does_not_differ_from_itself(scored):
    result = qsurgeon.compare(["none", "none"], MODEL, calib=(row for row in VALUES))
    assert result.verdict.startswith("No difference")
    assert result.report["pairs"] == [
        {"first": "none #1", "second": "none #2", "gain": 0, "interval": [0, 0], "clear": False}
    ]
    assert len(scored) == 1


def test_local_processes_give_the_scores_that_apply_does(tmp_path, capfd):
    result = qsurgeon.compare({"plain": [], "split": ["split_concat"]}, MODEL, output=tmp_path, **DATA)
    applied = qsurgeon.apply(["split_concat"], MODEL, **DATA).report
    assert [v.score.value for v in result.variants] == [applied["baseline"], applied["final"]]
    assert result.verdict.startswith("split is clearly best")
    assert json.loads((tmp_path / "report.json").read_text())["best"] == "split"
    assert not (tmp_path / "sweep.json").exists()
    assert capfd.readouterr() == ("", "")


def test_a_shared_prefix_runs_once(scored):
    runs = []

    @dataclass(frozen=True)
    class Count(Pass):
        def run(self, model, context):
            runs.append(1)
            return Outcome()

    qsurgeon.compare([[Count(), "split_concat"], [Count(), "detach_decode"]], MODEL, **DATA)
    assert len(runs) == 1


def test_each_recipe_keeps_its_format_but_the_task_is_shared(scored):
    result = qsurgeon.compare([[], {"passes": [], "format": "float32"}], MODEL, max_drop=1, **DATA)
    assert result.variants[1].score.value > 99.9 > 50 > result.variants[0].score.value
    assert result.ok
    assert not qsurgeon.compare([[], []], MODEL, max_drop=1, **DATA).ok
    with pytest.raises(Refused, match="differ in `input`"):
        qsurgeon.compare([{"passes": [], "input": {"std": std}} for std in (1, 255)], MODEL, **DATA)
    with pytest.raises(Refused, match="two or more"):
        qsurgeon.compare(["none"], MODEL, **DATA)
    with pytest.raises(Refused, match="no samples"):
        qsurgeon.compare([[], []], MODEL)


def interrupt(folder):
    def stop(label, done, total):
        if label == "Scoring detached":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), qsurgeon.listening(stop):
        qsurgeon.compare(RECIPES, MODEL, output=folder, **DATA)


def test_an_interrupted_sweep_resumes(tmp_path, scored):
    expected = numbers(qsurgeon.compare(RECIPES, MODEL, **DATA))
    interrupt(tmp_path)
    scored.clear()
    assert numbers(qsurgeon.compare(RECIPES, MODEL, output=tmp_path, **DATA)) == expected
    assert scored == ["Scoring detached"]


@pytest.mark.parametrize("key", DATA)
def test_scores_from_other_samples_are_not_resumed(key, tmp_path, scored):
    interrupt(tmp_path)
    scored.clear()
    qsurgeon.compare(RECIPES, MODEL, output=tmp_path, **DATA | {key: DATA[key] / 2})
    assert len(scored) == 3


def test_a_strange_sweep_file_is_left_alone(tmp_path):
    (tmp_path / "sweep.json").write_text("{}")
    with pytest.raises(Refused, match="not the state"):
        qsurgeon.compare(RECIPES, MODEL, output=tmp_path, **DATA)
    assert (tmp_path / "sweep.json").read_text() == "{}"


def test_a_cluster_that_loses_a_worker_gives_the_local_numbers(tmp_path, scored):
    distributed = pytest.importorskip("distributed")
    here, marker, file = os.getpid(), tmp_path / "killed", tmp_path / "eval.npy"

    def closeness(found, wanted, position):
        if position == 12 and os.getpid() != here and not marker.exists():
            marker.touch()
            os._exit(1)
        return 100 - np.abs(found["y"] - wanted["y"]).mean()

    def unshare(label, done, total):
        if label == "Scoring plain":
            file.unlink(missing_ok=True)

    task = TaskSpec(metric=closeness)
    expected = numbers(qsurgeon.compare(RECIPES, MODEL, task=task, **DATA))
    np.save(file, DATA["eval"])
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**options) as cluster, qsurgeon.listening(unshare):
        address = cluster.scheduler_address
        found = qsurgeon.compare(RECIPES, MODEL, task=task, calib=DATA["calib"], eval=file, scheduler=address)
    assert marker.exists()
    assert numbers(found) == expected


def test_a_scheduler_that_does_not_answer_is_refused(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(Refused, match="No Dask scheduler answers"):
            qsurgeon.compare(RECIPES, MODEL, scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}", **DATA)


@pytest.fixture
def default(monkeypatch, scored):
    return lambda *passes: monkeypatch.setattr(
        searching, "built_in_recipes", lambda: {"default": list(passes)}
    )


def test_search_leaves_a_poor_default_and_writes_the_recipe(default, tmp_path):
    default()
    result = qsurgeon.search(MODEL, output=tmp_path, **DATA)
    assert result.final.pairs[0].difference.interval[0] > 50
    assert result.held_back == {"metric": "fidelity", "samples": 6}
    assert (
        qsurgeon.apply(tmp_path / "recipe.yaml", MODEL, **DATA).report["final"] == result.chosen.score.value
    )


def test_search_keeps_the_default_and_never_looks_at_the_evaluation_set(scored):
    a, b = (qsurgeon.search(MODEL, calib=DATA["calib"], eval=DATA["eval"] * k) for k in (1, 5))
    assert [(t.variant.name, t.variant.score) for t in a.trials] == [
        (t.variant.name, t.variant.score) for t in b.trials
    ]
    assert len(a.trials) > 2
    assert a.recipe.passes == load_recipe("default").passes
    assert a.reason.startswith("Kept the default")


@pytest.mark.parametrize(("max_drop", "passes"), [(100, []), (5, ["detach_decode"])])
def test_search_takes_the_fastest_within_the_limit(max_drop, passes, default, monkeypatch):
    default("detach_decode")
    times = iter([10, 1])  # the default, then no passes
    monkeypatch.setattr(sweep, "latency", lambda content: next(times, 10))
    result = qsurgeon.search(MODEL, max_drop=max_drop, **DATA)
    assert [rewrite.name for rewrite in result.recipe.passes] == passes
    assert result.ok


def test_search_says_what_the_budget_left_untried(default):
    default("detach_decode")
    result = qsurgeon.search(MODEL, budget=0, **DATA)
    assert [trial.variant.name for trial in result.trials] == ["default"]
    assert "without detach_decode" in result.untried
    assert "no time" in result.reason
    with pytest.raises(Refused, match="at least 8"):
        qsurgeon.search(MODEL, calib=VALUES[:4])


def test_edits_vary_options_and_add_only_exact_passes():
    @dataclass(frozen=True)
    class Tune(Pass):
        mode: Literal["a", "b"] = "a"
        deep: bool = True
        rate: float = 2.0
        names: tuple[str, ...] = field(default=())

        def __post_init__(self):
            if self.rate > 4:
                raise ValueError

        def run(self, model, context):
            return Outcome()

    found = dict(edits((Tune(),)))
    assert [name for name in found if name.startswith("tune")] == [
        "tune mode=b",
        "tune deep=False",
        "tune rate=0.5",
    ]
    assert "with split_concat" in found
    assert all(rewrite.exact for passes in found.values() for rewrite in passes)
