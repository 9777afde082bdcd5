import itertools
import struct
import subprocess
import sys
import tempfile
from functools import partial

import cv2
import numpy as np
import pytest
from pictures import folder_of, photo, save, takes

from qsurgeon.data import sources
from qsurgeon.data.images import InputSpec
from qsurgeon.data.samples import hold_back
from qsurgeon.data.sources import open_samples
from qsurgeon.data.survey import survey
from qsurgeon.errors import Refused
from qsurgeon.parallel import imap

DATA = np.random.default_rng(0).random((5, 3, 16, 16), np.float32)


def stacked(samples, name="x"):
    return np.concatenate([feed[name] for feed in samples])


def saved(path, write, *args, **arrays):
    write(path, *args, **arrays)
    return path


SOURCES = {
    "npy": lambda d: saved(d / "a.npy", np.save, DATA),
    "float64": lambda d: saved(d / "a.npy", np.save, DATA.astype(">f8")),
    "fortran": lambda d: saved(d / "a.npy", np.save, np.asfortranarray(DATA)),
    "batched rows": lambda d: saved(d / "a.npy", np.save, DATA[:, None]),
    "npz": lambda d: saved(d / "a.npz", np.savez, x=DATA, labels=np.arange(5)),
    "compressed": lambda d: str(saved(d / "a.npz", np.savez_compressed, DATA)),
    "fortran npz": lambda d: saved(d / "a.npz", np.savez, np.asfortranarray(DATA)),
    "array": lambda d: DATA,
    "dict": lambda d: {"x": DATA},
    "rows": lambda d: list(DATA),
    "feeds": lambda d: ({"x": row[None]} for row in DATA),
    "lists": lambda d: iter([[row[None]] for row in DATA]),
    "batches": lambda d: [DATA[:2], DATA[2:]],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_samples_in_any_order_on_threads(kind, tmp_path):
    samples = open_samples(SOURCES[kind](tmp_path), takes())
    order = [4, 0, 3, 3, 1, 2] * 10
    found = stacked(imap(samples.__getitem__, order))
    assert found.dtype == np.float32
    assert np.array_equal(found, DATA[order])
    assert samples.digest == open_samples(DATA, takes()).digest


def test_a_sample_is_a_copy():
    data = DATA.copy()
    open_samples(data, takes())[0]["x"][:] = 0
    assert np.array_equal(data, DATA)


def test_a_generator_serves_twice_even_if_it_reuses_its_buffer():
    def rows():
        buffer = np.empty_like(DATA[0])
        for row in DATA:
            buffer[:] = row
            yield buffer

    source = rows()
    for _ in range(2):
        assert np.array_equal(stacked(open_samples(source, takes())), DATA)


def test_several_inputs(tmp_path):
    graph, sizes = takes(x=(1, 3, 16, 16), size=(1, 2)), np.arange(10).reshape(5, 2)
    for source in (saved(tmp_path / "a.npz", np.savez, size=sizes, x=DATA), zip(DATA, sizes, strict=True)):
        samples = open_samples(source, graph)
        assert np.array_equal(stacked(samples, "size"), sizes)
        assert np.array_equal(stacked(samples), DATA)
    with pytest.raises(Refused, match="no array for the input 'size'"):
        open_samples({"x": DATA}, graph)
    with pytest.raises(Refused, match="different number"):
        open_samples({"x": DATA, "size": sizes[:3]}, graph)


def test_a_fixed_batch_is_filled_with_copies():
    samples = open_samples(DATA, takes(x=(2, 3, 16, 16)))
    assert len(samples) == 5
    assert np.array_equal(samples[3]["x"], DATA[[3, 3]])


def test_uint8_inputs_take_only_whole_pixels(tmp_path):
    graph = takes(np.uint8)
    assert open_samples(np.rint(DATA * 255), graph)[0]["x"].dtype == np.uint8
    assert folder_of(tmp_path, ["a.png"], graph)[0]["x"].dtype == np.uint8
    with pytest.raises(Refused, match="cannot hold"):
        open_samples(DATA, graph)
    with pytest.raises(Refused, match="raw uint8 pixels"):
        open_samples(tmp_path, graph, InputSpec(std=255))


def truncated(path):
    path.write_bytes(path.read_bytes()[:-200])
    return path


BAD = [
    (lambda d: d, "holds no images"),
    (lambda d: d / "gone.npy", "gone.npy' does not exist"),
    (lambda d: DATA[:0], "no samples"),
    (lambda d: iter([]), "no samples"),
    (lambda d: DATA.transpose(0, 2, 3, 1), r"\(5, 16, 16, 3\).*\(N, 3, 16, 16\).*transpose\(0, 3, 1, 2\)"),
    (lambda d: DATA[..., :8], r"\(5, 3, 16, 8\).*\(N, 3, 16, 16\).*--input-shape"),
    (lambda d: np.where(np.arange(5)[:, None, None, None] == 3, np.nan, DATA), "'x' is NaN.* sample 3"),
    (lambda d: DATA.astype(float) * 1e300, "infinite in sample 0"),
    (lambda d: truncated(saved(d / "a.npy", np.save, DATA)), "Cannot read"),
    (lambda d: truncated(saved(d / "a.npz", np.savez, DATA)), "Cannot read"),
    (lambda d: saved(d / "a.npy", np.save, DATA.astype(object)), "Cannot read"),
    (lambda d: saved(d / "a.npz", np.savez, DATA.astype(object)), "Cannot read"),
    (lambda d: [(DATA[0], np.array(3))], "without labels"),
    (lambda d: [(DATA[0], 3)], "only the model's inputs"),
    (lambda d: 7, "from a int"),
    (lambda d: save(d / "a.png", photo(0)).parent, "does not say how"),
]


@pytest.mark.parametrize(("make", "message"), BAD)
def test_bad_data_is_refused(make, message, tmp_path):
    with pytest.raises(Refused, match=message):
        open_samples(make(tmp_path), takes())


def test_an_endless_iterable_is_refused(monkeypatch):
    monkeypatch.setattr(sources, "MOST_ITEMS", 20)
    with pytest.raises(Refused, match="over 20 items"):
        open_samples(itertools.repeat(DATA[0]), takes())


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_refused(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "r+b"))
    with pytest.raises(Refused, match=r"Cannot keep.*TMPDIR"):
        open_samples(list(DATA), takes())


def test_damaged_and_missing_images_are_all_named(tmp_path):
    files = [save(tmp_path / name, photo(0, 200, 200)) for name in ("a.jpg", "b.jpg", "c.png", "d.jpg")]
    files[0].write_bytes(b"")
    truncated(files[1])
    truncated(files[2])
    with pytest.raises(Refused, match=r"a\.jpg.*b\.jpg.*c\.png', '[^']*e\.jpg'"):
        open_samples([*files, tmp_path / "e.jpg"], takes(), InputSpec())


def test_an_untidy_folder_reads_like_a_clean_one(tmp_path):
    clean, untidy = tmp_path / "clean", tmp_path / "ünt idy"
    grey, image = photo(0)[..., 0], photo(1)
    for name, pixels in {"1": np.dstack([grey] * 3), "2": image, "3": image}.items():
        save(clean / f"{name}.png", pixels)
    save(untidy / "1 写真.png", grey)
    save(untidy / "2.PNG", np.dstack([image, np.full_like(grey, 255)]))
    save(untidy / "3.png", image.astype(np.uint16) * 257)
    jpeg = save(untidy / "4.JPG", image).read_bytes()
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHIII", 8, 1, 0x112, 3, 1, 6, 0)  # turn clockwise
    (untidy / "4.JPG").write_bytes(
        jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 2) + exif + jpeg[2:]
    )
    save(clean / "4.png", np.rot90(cv2.imdecode(np.frombuffer(jpeg, np.uint8), 1), -1))
    for junk in (".DS_Store", "._2.PNG", "Thumbs.db"):
        (untidy / junk).write_bytes(b"junk")
    (untidy / "loop").symlink_to(untidy)
    a, b = (stacked(open_samples(f, takes(), InputSpec(resize="letterbox"))) for f in (clean, untidy))
    assert np.array_equal(a, b)


@pytest.mark.parametrize(
    ("resize", "rows"),
    [("stretch", (0, 16)), ("letterbox", (4, 12)), ("letterbox-corner", (0, 8)), ("center-crop", (0, 16))],
)
@pytest.mark.parametrize("last", [False, True])
def test_preprocessing(resize, rows, last, tmp_path):
    save(tmp_path / "a.png", np.full((20, 40, 3), (10, 20, 30), np.uint8))
    spec = InputSpec(resize=resize, pad=7, mean=(1, 2, 3), std=2)
    samples = open_samples(tmp_path, takes(x=(1, 16, 16, 3) if last else (1, 3, 16, 16)), spec)
    pixels = np.full((16, 16, 3), 7)
    pixels[slice(*rows)] = (30, 20, 10)
    expected = (pixels - (1, 2, 3)) / 2
    assert np.array_equal(samples[0]["x"][0], expected if last else expected.transpose(2, 0, 1))
    assert np.array_equal(samples.picture(0), pixels)


def test_center_crop_keeps_the_middle_and_one_channel_is_grey(tmp_path):
    image = photo(0, 32, 64)
    save(tmp_path / "a.png", image)
    samples = open_samples(tmp_path, takes(x=(1, 1, 16, 16)), InputSpec(resize="center-crop", crop=0.5))
    assert np.array_equal(samples[0]["x"][0, 0], cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[8:24, 24:40])


def test_images_are_decoded_once(tmp_path):
    samples = folder_of(tmp_path, ["a.png"])
    before = samples[0]["x"]
    (tmp_path / "a.png").unlink()
    assert np.array_equal(samples[0]["x"], before)


def test_hold_back_keeps_copies_on_one_side():
    fit, held = hold_back(open_samples(np.tile(DATA[:4], (3, 1, 1, 1)), takes()))
    assert (len(fit), fit.distinct, len(held), held.distinct) == (9, 3, 3, 1)
    assert not any(np.array_equal(feed["x"], held[0]["x"]) for feed in fit)
    with pytest.raises(Refused, match="1 distinct"):
        hold_back(held)


def test_survey():
    photos = np.float32([photo(seed, 16, 16).transpose(2, 0, 1) for seed in range(40)])

    def warnings(*sets):
        return " ".join(survey(*(open_samples(values, takes()) for values in sets)))

    assert warnings(photos[:20], photos[20:]) == ""
    assert "only 1 distinct sample among 20" in warnings(photos[[0] * 20])
    assert "random noise" in warnings(np.random.default_rng(0).random(photos.shape))
    assert "Preprocess both" in warnings(photos[:20] / 255, photos[20:])
    assert "5 of the 20" in warnings(photos[:25], photos[20:])


GROWTH = """
import sys, numpy as np
from pictures import takes
from qsurgeon.data.sources import open_samples
from qsurgeon.scoring.judge import Judge
for count in (16, 160):
    path = f"{sys.argv[1]}/{count}.npy"
    np.lib.format.open_memmap(path, "w+", np.float32, (count, 3, 160, 160))
    for source in (path, (np.full((3, 160, 160), i, np.float32) for i in range(count))):
        Judge(lambda feed: feed, open_samples(source, takes(x=(1, 3, 160, 160)))).score(lambda feed: feed)
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_does_not_grow_with_the_count(tmp_path, request):
    command = [sys.executable, "-c", GROWTH, tmp_path]
    output = subprocess.check_output(command, cwd=request.path.parents[1], text=True)
    few, many = map(int, output.split())
    assert many - few < 15_000  # kB; the samples alone are 44 MB more


@pytest.mark.parametrize(
    ("spec", "fix"),
    [({"mean": 0.5, "std": 0.5}, "{mean: 127.5, std: 127.5}"), ({"std": 1 / 255}, "{std: 255.0}")],
)
def test_mean_and_std_on_another_scale_are_named(spec, fix):
    assert fix in " ".join(survey(open_samples(DATA, takes(), InputSpec(**spec))))
    assert "input.std" not in " ".join(survey(open_samples(DATA, takes(), InputSpec(std=255))))
