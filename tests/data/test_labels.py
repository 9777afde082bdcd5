import json
import struct
import zlib

import numpy as np
import pytest
from pictures import folder_of, save, takes

from qsurgeon.data.box_labels import read_coco, read_yolo
from qsurgeon.data.class_labels import read_classes
from qsurgeon.data.images import InputSpec
from qsurgeon.data.labels import IGNORED
from qsurgeon.data.mask_labels import read_masks
from qsurgeon.data.samples import hold_back
from qsurgeon.data.sources import open_samples
from qsurgeon.errors import Refused

NAMES = ["a.jpg", "b.jpg", "c.jpg"]


def written(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path


def classes(path, samples, declared=None, count=3):
    labels = read_classes(path, samples, declared, count)
    return [int(labels.truth(index)["class"]) for index in range(len(samples))]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.jpg,2\nb.jpg,0\nc.jpg,1\n",
        "\ufeffFile;LABEL\r\nc.jpg;1\r\n;\r\n\r\na.jpg;2,0\r\nb.jpg;0",
        "Validation set, March\n\nfile,label,note\na.jpg,2,x\nb.jpg, 0 ,\nc.jpg,1.0,\n",
        "sep=;\nLabel;File Name\n2;a.jpg\n0;b.jpg\n1;c.jpg\n",
        'C:\\data\\a.jpg\t2\n"val/b.jpg"\t0\n./c.jpg\t1\n',
        "a.jpg 2\nb.jpg 0\nc.jpg 1\n",
        ",image_id,class\n0,a,2\n1,b,0\n2,c,1\n",
        "Bild,Klasse\na.jpg,zebra\nb.jpg,cat\nc.jpg,dog\n",
    ],
)
def test_a_csv_as_people_save_it(text, tmp_path):
    assert classes(written(tmp_path / "l.csv", text), folder_of(tmp_path / "val", NAMES)) == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,2\nb.jpg,0\n", r"no entry for '.*c\.jpg'"),
        ("a.jpg,2\nb.jpg,\nc.jpg,1\n", "Line 2"),
        ("a.jpg,3\nb.jpg,0\nc.jpg,1\n", "label '3'.*3 classes"),
        ("a.jpg,2\nb.jpg,NA\nc.jpg,1\n", "mixes class numbers with 'NA'"),
        ("a.jpg,2\na.jpg,1\nb.jpg,0\nc.jpg,1\n", "2 entries"),
        ("a.jpg,2,0\nb.jpg,0,1\nc.jpg,1,1\n", "which column"),
        ("a.jpg,cat\nb.jpg,dog\nc.jpg,cat\n", r"3 class\(es\).* has 2"),
        ("2\n0\n1\n", "which image"),
        ("", "which column"),
    ],
)
def test_a_doubtful_csv_is_refused(text, message, tmp_path):
    with pytest.raises(Refused, match=message):
        classes(written(tmp_path / "l.csv", text), folder_of(tmp_path / "val", NAMES))


def test_class_subfolders_may_repeat_file_names(tmp_path):
    samples = folder_of(tmp_path, ["cat/1.jpg", "cat/2.jpg", "dog/1.jpg"])
    assert classes(tmp_path, samples, count=2) == [0, 0, 1]
    assert classes(tmp_path, samples, ("dog", "fox", "cat")) == [2, 2, 0]


def test_labels_follow_held_back_images_and_arrays(tmp_path):
    rows = "".join(f"{i:02}.png,{i}\n" for i in range(12))
    path = written(tmp_path / "l.csv", rows)
    np.save(tmp_path / "l.npy", np.arange(12))
    images = folder_of(tmp_path / "val", [f"{i:02}.png" for i in range(12)])
    arrays = open_samples(list(images), takes())
    for samples, labels in ((images, path), (arrays, path), (arrays, tmp_path / "l.npy")):
        held = hold_back(samples)[1]
        assert classes(labels, held, count=12) == [entry.position for entry in held.entries] != [0, 1, 2]
    with pytest.raises(Refused, match=r"labels 12 images.* 5 samples"):
        classes(path, open_samples(list(images[:5]), takes()), count=12)


def coco(tmp_path, scale=1, **changes):
    content = {
        "images": [{"id": 9, "file_name": "a.jpg", "width": 32 * scale, "height": 24 * scale}],
        "categories": [{"id": 7, "name": "dog"}, {"id": 1, "name": "person"}],
        "annotations": [{"image_id": 9, "category_id": 7, "bbox": [v * scale for v in (8, 6, 16, 12)]}],
    }
    return written(tmp_path / "l.json", "\ufeff" + json.dumps(content | changes))


def test_boxes_land_in_input_pixels_from_every_form(tmp_path):
    images = folder_of(tmp_path / "val", ["a.jpg"], resize="letterbox")
    arrays = open_samples(list(images), takes(), InputSpec(resize="letterbox"))
    found = [
        read_coco(coco(tmp_path, s), x, None, 2, 0, False) for s, x in ((1, images), (3, images), (1, arrays))
    ]
    for text in (
        "\ufeff1 0.5 0.5 0.5 0.5\r\n\r\n",
        "1 .25 .25 .75 .25 .75 .75",
        "1 .5 .5 .5 .5 .1 .1 2 .2 .2 0",
    ):
        labels = read_yolo(written(tmp_path / "yolo" / "a.txt", text).parent, images, 2, 0, False)
        assert labels.truth(0)["boxes"].tolist() == [[4, 5, 12, 11]]
    for labels in found:
        assert labels.truth(0)["boxes"].tolist() == [[4, 5, 12, 11]]
        assert labels.truth(0)["classes"].tolist() == [1]
    with pytest.raises(Refused, match="how it was resized"):
        read_coco(coco(tmp_path), open_samples(list(images), takes()), None, 2, 0, False).truth(0)


def test_the_task_says_which_categories_the_model_has(tmp_path):
    samples, path = folder_of(tmp_path / "val", ["a.jpg"]), coco(tmp_path)

    def found(declared, count, ids=False):
        return read_coco(path, samples, declared, count, 0, ids).truth(0)["classes"].tolist()

    assert (found(("dog",), 1), found(("person",), 1), found(None, 91, ids=True)) == ([0], [], [7])
    with pytest.raises(Refused, match=r"1 class\(es\).* has 2"):
        found(None, 1)
    with pytest.raises(Refused, match="Did you mean 'person'"):
        found(("persn",), 1)


def test_bad_box_labels_are_refused_with_their_place(tmp_path):
    samples = folder_of(tmp_path / "val", ["a.jpg"])
    with pytest.raises(Refused, match=r"annotations\.0\.bbox"):
        read_coco(coco(tmp_path, annotations=[{"image_id": 9, "category_id": 7}]), samples, None, 2, 0, False)
    with pytest.raises(Refused, match="not JSON"):
        read_coco(written(tmp_path / "l.json", "{"), samples, None, 2, 0, False)
    for text, message in (
        ("\n0 16 12 8 8", "Line 2"),
        ("dog .5 .5 .1 .1", "Line 1"),
        ("5 .5 .5 .1 .1", "class 5"),
    ):
        with pytest.raises(Refused, match=message):
            read_yolo(written(tmp_path / "yolo" / "a.txt", text).parent, samples, 2, 0, False).truth(0)
    with pytest.raises(Refused, match="named after"):
        read_yolo(written(tmp_path / "other" / "z.txt", "").parent, samples, 2, 0, False)


def palette_png(indices):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *indices.shape[::-1], 8, 3, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(np.pad(indices, ((0, 0), (1, 0))).tobytes()))
    colours = chunk(b"PLTE", np.random.default_rng(0).bytes(768))
    return b"\x89PNG\r\n\x1a\n" + header + colours + rows + chunk(b"IEND", b"")


def test_masks(tmp_path):
    samples = folder_of(tmp_path / "val", ["a.jpg"], resize="letterbox-corner")
    mask, file = np.zeros((24, 32), np.uint8), tmp_path / "masks" / "a.png"
    mask[:, 16:] = 255
    expected = np.full((16, 16), IGNORED)
    expected[:12] = np.arange(16) >= 8
    assert np.array_equal(read_masks(save(file, mask).parent, samples).truth(0)["mask"], expected)
    mask[:, :16] = 3
    expected[:12] = np.where(np.arange(16) < 8, 3, IGNORED)
    file.write_bytes(palette_png(mask))
    assert np.array_equal(read_masks(file.parent, samples).truth(0)["mask"], expected)
    with pytest.raises(Refused, match="in colour"):
        read_masks(save(file, np.dstack([mask, mask, 0 * mask])).parent, samples)


def mask_from(saved, tmp_path):
    np.save(tmp_path / "masks.npy", saved)
    samples = open_samples(np.zeros((1, 3, 16, 16), np.float32), takes(), None)
    return read_masks(tmp_path / "masks.npy", samples, 2).truth(0)["mask"]


@pytest.mark.parametrize("shape", [(1, 16, 16), (1, 1, 16, 16), (1, 16, 16, 1)], ids=str)
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int64, np.float16, np.float32])
def test_mask_arrays_as_frameworks_save_them(tmp_path, shape, dtype):
    mask = np.tri(16)
    assert np.array_equal(mask_from(mask.astype(dtype).reshape(shape), tmp_path), mask)


@pytest.mark.parametrize("mark", [-1, -100, 255])
def test_pixels_that_do_not_count(tmp_path, mark):
    found = mask_from(np.where(np.tri(16), mark, 1)[None], tmp_path)
    assert np.array_equal(found, np.where(np.tri(16), IGNORED, 1))


@pytest.mark.parametrize("value", [0.9, np.nan])
def test_a_mask_of_scores_is_refused(tmp_path, value):
    with pytest.raises(Refused, match="not whole numbers"):
        mask_from(np.tri(16)[None] * value, tmp_path)
