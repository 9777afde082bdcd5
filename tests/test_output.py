import errno
import json
import os

import pytest

from qsurgeon import output
from qsurgeon.errors import Refused
from qsurgeon.output import write_file, write_folder

FIRST = {"model.tflite": b"one", "tail.onnx": b"tail"}
SECOND = {"model.tflite": b"two", "report.json": b"{}"}


def content(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    write_folder(tmp_path / "out", "apply", FIRST, {})
    (tmp_path / "out" / "notes.txt").write_text("mine")
    return tmp_path / "out"


def test_a_second_run_removes_our_stale_files_and_keeps_the_users(folder):
    write_folder(folder, "apply", SECOND, {"io": "int8"})
    found = content(folder)
    manifest = json.loads(found.pop("manifest.json"))
    assert found == {**SECOND, "notes.txt": b"mine"}
    assert (manifest["format_version"], manifest["io"], list(manifest["files"])) == (1, "int8", list(SECOND))


def test_a_new_folder_gets_the_usual_permissions(folder):
    (folder.parent / "plain").mkdir()
    assert folder.stat().st_mode == (folder.parent / "plain").stat().st_mode


@pytest.mark.parametrize("name", ["report.json", "model.tflite", "manifest.json", "tail.onnx"])
def test_a_file_that_we_did_not_write_or_that_was_edited_is_never_replaced(folder, name):
    (folder / name).write_text('{"name": "my app"}')
    before = content(folder)
    with pytest.raises(Refused, match=f"{name}.*did not write"):
        write_folder(folder, "apply", SECOND, {}, reserved=["tail.onnx"])
    assert content(folder) == before


def test_an_input_is_not_replaced_or_removed_even_if_we_wrote_it(folder):
    (folder.parent / "link.onnx").symlink_to(folder / "tail.onnx")
    with pytest.raises(Refused, match="its own input"):
        write_folder(folder, "apply", SECOND, {}, inputs=[folder.parent / "link.onnx"])


def test_one_command_does_not_clear_the_folder_of_another(folder):
    with pytest.raises(Refused, match="output of `qsurgeon apply`"):
        write_folder(folder, "verify", {"report.json": b"{}"}, {})


def test_a_manifest_reaches_only_its_own_folder(folder):
    (folder.parent / "outside").write_bytes(b"one")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"]["../outside"] = manifest["files"]["model.tflite"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    write_folder(folder, "apply", SECOND, {})
    assert (folder.parent / "outside").exists()


@pytest.mark.parametrize("existing", [True, False])
def test_a_full_disk_changes_nothing(folder, monkeypatch, existing):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = content(folder.parent)
    monkeypatch.setattr(output.os, "fsync", full)
    with pytest.raises(Refused, match="No space left"):
        write_folder(folder if existing else folder.parent / "new", "apply", SECOND, {})
    assert content(folder.parent) == before


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("moves", range(6))
def test_ctrl_c_at_any_rename_leaves_the_earlier_output(folder, monkeypatch, moves, after):
    real, calls = os.replace, []

    def interrupted(source, target):
        calls.append(source)
        if after or len(calls) != moves + 1:
            real(source, target)
        if len(calls) == moves + 1:
            raise KeyboardInterrupt

    before = content(folder)
    monkeypatch.setattr(output.os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_folder(folder, "apply", SECOND, {})
    assert content(folder) == before


def test_a_file_in_place_of_the_folder_is_refused(folder):
    with pytest.raises(Refused, match="not a folder"):
        write_folder(folder / "notes.txt" / "deeper", "apply", FIRST, {})


def test_one_file_is_replaced_only_when_asked_and_never_if_it_is_an_input(tmp_path):
    path = tmp_path / "sub" / "recipe.yaml"
    write_file(path, b"a")
    write_file(path, b"a")
    with pytest.raises(Refused, match="already exists"):
        write_file(path, b"b")
    with pytest.raises(Refused, match="its own input"):
        write_file(path, b"b", replace=True, inputs=[path])
    write_file(path, b"b", replace=True)
    assert content(path.parent) == {"recipe.yaml": b"b"}
