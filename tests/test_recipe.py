import json
from dataclasses import dataclass
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path
from typing import Literal, get_args

import pytest

from qsurgeon import catalogue, passes
from qsurgeon.errors import Refused
from qsurgeon.passes import DetachDecode, Outcome, Pass, SplitConcat
from qsurgeon.recipe import CONFIGS, Format, Settings, built_in_recipes, load_recipe
from qsurgeon.tflite.convert import BOUNDARIES, FORMATS
from qsurgeon.tflite.targets import TARGETS

CLEAN = """\
passes:
  - detach_decode
  - split_concat: {ratio: 3}
input:
  resize: letterbox-corner
  color: bgr
task: {kind: detection, decoder: yolov5}
input_shape: [1, 3, 64, 64]
data: {calib: bilder/größe}
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(tmp_path / "r.yaml")

    return read


def test_a_file_gives_passes_settings_and_paths_beside_it(read, tmp_path):
    recipe = read(CLEAN)
    assert recipe.passes == (DetachDecode(), SplitConcat(ratio=3))
    assert (recipe.settings.input.color, recipe.settings.input_shape) == ("bgr", (1, 3, 64, 64))
    assert recipe.settings.data.calib == tmp_path / "bilder" / "größe"
    again = read(recipe.to_yaml())
    assert (again.passes, again.settings) == (recipe.passes, recipe.override(data={}).settings)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n" + CLEAN + "\n\n",
        CLEAN.replace("passes", "Passes").replace("ratio", "Ratio").replace("detach_decode", "Detach-Decode"),
        CLEAN.replace("bgr", "BGR").replace("yolov5", "YOLOv5").replace("x-corner", "x_corner"),
        CLEAN.replace("detach_decode", "detach_decode:").replace("ratio: 3", "ratio: '3'"),
        CLEAN.replace("[1, 3, 64, 64]", "1,3,64,64"),
        CLEAN.replace("[1, 3, 64, 64]", "1x3x64x64"),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "detach_decode",
            "detach_decod",
            "line 2: There is no pass 'detach_decod'. Did you mean 'detach_decode'",
        ),
        ("ratio", "ration", "line 3: There is no key 'ration' in split_concat. Did you mean 'ratio'"),
        ("ratio: 3", "ratio: big", "line 3: 'ratio' in split_concat cannot be 'big'"),
        ("ratio: 3", "ratio: .nan", "line 3: 'ratio' in split_concat cannot be nan"),
        ("ratio: 3", "ratio: yes", "line 3: 'ratio' in split_concat cannot be True"),
        ("color", "colour", "line 6: There is no key 'colour' in 'input'. Did you mean 'color'"),
        ("letterbox-corner", "leterbox", "line 5: 'resize' .* Did you mean 'letterbox'"),
        ("yolov5", "yolo5", "line 7: 'decoder' .* Did you mean 'yolov5'"),
        (", decoder: yolov5", "", "line 7: In 'task': Detection needs a `decoder`"),
        ("input:", "inputs:", "line 4: There is no key 'inputs' in the recipe. Did you mean 'input'"),
        ("  color: bgr", "  color: bgr\n  Color: rgb", "line 7: 'color' is already set on line 6"),
        (" {ratio: 3}", "\n    ratio: 3", "line 3: Write a pass as"),
        ("  color", "\tcolor", "line 6: This is not valid YAML"),
        ("64, 64]", "0, 64]", "line 8: 'input_shape' cannot be"),
        ("color: bgr", "mean: 1, 2, 3", "line 6: 'mean' .* Put several in square brackets"),
        ("yolov5", "yolov5, classes: [no, go]", "line 7: 'classes' .* It should be a valid string"),
        ("detach_decode", "!!python/name:os.getcwd", "line 2: This is not valid YAML"),
    ],
)
def test_a_mistake_is_located_and_a_near_name_offered(read, old, new, message):
    with pytest.raises(Refused, match=rf"r\.yaml, {message}"):
        read(CLEAN.replace(old, new))


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Add the key 'passes'"),
        ("passes: detach_decode", "as a list"),
        ("just words", "'key: value' pairs"),
        (b"passes: [\xff\x00\xfe]", "not YAML text"),
        ("passes: []\nmax_drop: 2020-13-45", "not YAML text"),
        (LAUGHS, "expands to more than"),
        ("passes: &a [*a]", "expands to more than"),
        ("passes: " + "[" * 50_000, "nests more than"),
        ("#" * 300_000, "too large"),
        ("passes:\n" + "- detach_decode\n" * 65, "at most 64"),
    ],
    ids=range(10),
)
def test_what_is_no_recipe_or_past_a_limit_is_refused(read, text, message):
    with pytest.raises(Refused, match=message):
        read(text)


def test_built_in_recipes_are_found_from_any_folder_and_a_local_file_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("default").mkdir()
    assert load_recipe("default") == load_recipe("configs/default.yaml")
    assert load_recipe("default").passes
    with pytest.raises(Refused, match="Did you mean 'default'"):
        load_recipe("defualt")
    with pytest.raises(Refused, match="recipe comes first"):
        load_recipe("model.onnx")
    Path("configs").mkdir()
    Path("configs/default.yaml").write_text("passes:")
    assert load_recipe("configs/default.yaml").passes == ()


@pytest.mark.parametrize("name", built_in_recipes())
def test_a_family_recipe_has_the_default_passes_and_the_others_only_passes(name):
    recipe = load_recipe(name)
    if name in ("yolox", "yolov5", "yolov8", "rtmdet", "imagenet"):
        assert recipe.passes == load_recipe("default").passes
        assert recipe.settings.input and recipe.settings.task
    else:
        assert recipe.settings == Settings()


def test_a_list_may_mix_objects_names_and_options():
    recipe = load_recipe([DetachDecode(), "split_concat", {"split_concat": {"ratio": 4}}])
    assert recipe.passes == (DetachDecode(), SplitConcat(), SplitConcat(ratio=4))
    with pytest.raises(Refused, match=r"Give an instance: DetachDecode\(\)"):
        load_recipe([DetachDecode])
    with pytest.raises(Refused, match="cannot be inf"):
        load_recipe([SplitConcat(ratio=float("inf"))])


def test_options_override_the_recipe_and_are_checked_like_it():
    recipe = load_recipe({"passes": [], "io": "uint8", "max_drop": 1})
    changed = recipe.override(io="float", max_drop=None, input_shape=["a:0:1,3", "b:2"]).settings
    assert (changed.io, changed.max_drop, changed.input_shape) == ("float", 1, {"a:0": (1, 3), "b": (2,)})
    with pytest.raises(Refused, match="Did you mean 'edgetpu'"):
        recipe.override(target="edge-tpu")


@dataclass(frozen=True)
class Plugged(Pass):
    """A pass from another package."""

    mode: Literal["a", "b"]

    def run(self, model, context):
        return Outcome()


def test_a_pass_can_come_from_an_entry_point(monkeypatch):
    targets = {"my_pass": f"{__name__}:Plugged", "broken": "no_such_module:X", "wrong": "json:loads"}
    found = EntryPoints(EntryPoint(name, value, "qsurgeon.passes") for name, value in targets.items())
    monkeypatch.setattr(passes, "entry_points", found.select)
    recipe = load_recipe([{"my_pass": {"mode": "B"}}])
    assert isinstance(recipe.passes[0], Plugged)
    assert recipe.to_dict() == {"passes": [{"my_pass": {"mode": "b"}}]}
    for name, message in {
        "my_pass": "Add the key 'mode'",
        "broken": "cannot be loaded",
        "wrong": "not a",
    }.items():
        with pytest.raises(Refused, match=message):
            load_recipe([name])


def test_every_built_in_pass_can_be_imported_by_its_class_name():
    source = Path(passes.__file__).read_text()
    for name, kind in passes.built_in().items():
        assert getattr(passes, kind.__name__) is kind
        assert f"{name} import {kind.__name__} as" in source, "add it for type checkers"


def test_the_recipe_offers_what_the_converter_has():
    fields = Settings.model_fields
    assert set(get_args(fields["target"].annotation)) == set(TARGETS)
    assert get_args(fields["io"].annotation) == BOUNDARIES
    assert set(get_args(Format)) == set(FORMATS) - {"weights"}


def test_the_published_schema_is_current():
    published = json.loads((CONFIGS / "recipe.schema.json").read_text())
    assert published == catalogue.schema(), "run: qsurgeon passes --schema > configs/recipe.schema.json"


def test_names_may_be_numbers(read):
    task = read(CLEAN.replace("yolov5", "yolov5, outputs: [345], classes: [10, 20]")).settings.task
    assert (task.outputs, task.classes, task.class_count) == (("345",), ("10", "20"), 2)
    assert read(CLEAN.replace("yolov5", "yolov5, classes: 80")).settings.task.classes == 80
