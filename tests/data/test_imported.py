import h5py
import numpy as np
import pytest

from seesay.errors import SeesayError
from seesay.vision import Extractor
from seesay.vision.imported import open_feature_file
from tests.data.helpers import LFS_POINTER, record, tsv_line, write_lines


@pytest.fixture
def dialogs(tmp_path):
    images = ["val/COCO_val2014_000000000042.jpg", "7.png"]  # neither exists, and neither need
    return write_lines(tmp_path / "own.jsonl", [record(name, name) for name in images])


def random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("key", ["image_id", "image_ids"])
@pytest.mark.parametrize(
    ("shape", "grid", "as_rows"),
    [
        ((36, 8), None, lambda a: a),
        ((8,), None, lambda a: a[None]),
        ((8, 2, 2), (2, 2), lambda a: a.reshape(8, 4).T),
        ((2, 2, 8), (2, 2), lambda a: a.reshape(4, 8)),
    ],
)
def test_hdf5(tmp_path, prepared, dialogs, key, shape, grid, as_rows):
    values = random(3, *shape)
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file[key], file["features"] = [7, 1, 42], values
    shards = prepared("jsonl", dialogs=dialogs, features=[f"regions={tmp_path}/f.h5"])
    assert (shards.features["regions"].width, shards.features["regions"].grid) == (8, grid)
    for dialog, expected in zip(shards, values[[2, 0]], strict=True):
        np.testing.assert_array_equal(dialog.features["regions"], as_rows(expected).astype("f2"))
    with pytest.raises(SeesayError, match="imported, so seesay cannot make them from an image"):
        Extractor(shards.features)


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n\r\n")])
def test_tsv_with_any_number_of_boxes(tmp_path, prepared, dialogs, start, end):
    few, many = random(10, 8), random(36, 8)
    boxed = tsv_line(7, few, [[64, 120, 320, 500]] * 10)
    text = start + end.join([boxed, tsv_line(42, many), boxed, ""])
    (tmp_path / "f.tsv").write_bytes(text.encode())
    shards = prepared("jsonl", dialogs=dialogs, features=[f"regions={tmp_path}/f.tsv"])
    for dialog, expected in zip(shards, [many, few], strict=True):
        np.testing.assert_array_equal(dialog.features["regions"], expected.astype("f2"))
    boxes = open_feature_file(tmp_path / "f.tsv").boxes("7.png")
    np.testing.assert_allclose(boxes, [[0.1, 0.25, 0.5, 1]] * 10)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], "no features for image 7.png"),
        ([tsv_line(7, random(3, 8))[:-40]], "do not fill 3 boxes"),
        ([tsv_line(7, random(3, 9))], "9 wide, not 8"),
        ([tsv_line(7, random(3, 8) * 1e6)], "not finite in 16 bits"),
        ([tsv_line(7, random(3, 8)), tsv_line(7, random(4, 8))], "there twice"),
    ],
)
def test_faulty_features_are_never_zeros(tmp_path, prepared, dialogs, lines, cause):
    path = write_lines(tmp_path / "f.tsv", [tsv_line(42, random(3, 8)), *lines])
    with pytest.raises(SeesayError, match=rf"line 2: .*f\.tsv.*{cause}"):
        prepared("jsonl", dialogs=dialogs, features=[f"regions={path}"])


@pytest.mark.parametrize("name", ["f.h5", "f.tsv"])
@pytest.mark.parametrize(("text", "cause"), [(LFS_POINTER, "git lfs"), ("a,b", "as features")])
def test_a_file_that_holds_no_features(tmp_path, prepared, dialogs, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(SeesayError, match=cause):
        prepared("jsonl", dialogs=dialogs, features=[f"regions={tmp_path / name}"])
