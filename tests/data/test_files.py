"""Finding and pairing files, and reading masks and text."""

import os
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageOps

from toolkit.data import EXIF_TURNS, ImageFile, find_files, find_folder, pair_by_stem, read_mask
from toolkit.utils import UserError, file_io

MASK = np.arange(12, dtype=np.uint8).reshape(3, 4)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return find_files(root)


def names(pairs):
    return {os.path.basename(path): os.path.basename(other) for path, other in pairs.items()}


def test_files_are_found_in_any_case_but_not_hidden_ones(tmp_path):
    touch(tmp_path, "z.txt", "a/b.TXT", "a/._b.txt", "__MACOSX/c.txt", "a/d.xml")
    assert find_files(tmp_path, [".txt"]) == [f"{tmp_path}/z.txt", f"{tmp_path}/a/b.TXT"]
    with pytest.raises(UserError, match=r"no folder .*A2"):
        find_files(tmp_path / "A2")


def test_a_folder_is_found_under_its_other_spellings(tmp_path):
    touch(tmp_path, "valid/Images/a.jpg")
    assert find_folder(tmp_path, "val", "images") == tmp_path / "valid/Images"
    assert find_folder(tmp_path, "test", "images") == tmp_path / "test/images"


def test_partners_match_exactly_or_else_in_any_spelling(tmp_path):
    images = touch(tmp_path / "i", "A.jpg", "a.jpg", "B.jpg", "c.jpg", "e\u0301.jpg", "f.jpg")
    labels = touch(tmp_path / "l", "A.txt", "a.txt", "b.txt", "c.jpg.txt", "é.txt")
    assert names(pair_by_stem(images, tmp_path / "i", labels, tmp_path / "l")) == {
        "A.jpg": "A.txt",
        "B.jpg": "b.txt",
        "a.jpg": "a.txt",
        "c.jpg": "c.jpg.txt",
        "e\u0301.jpg": "é.txt",
    }
    with pytest.raises(UserError, match=r"f.jpg has no label"):
        pair_by_stem(images, tmp_path / "i", labels, tmp_path / "l", required="label")
    with pytest.raises(UserError, match=r"A.jpg and .*a.jpg have one name"):
        pair_by_stem(images, tmp_path / "i", labels[:1], tmp_path / "l")


def test_masks_may_lie_beside_their_images(tmp_path):
    files = touch(tmp_path, "a.rf.1.jpg", "a.rf.1_mask.png")
    pairs = pair_by_stem(files, tmp_path, files, tmp_path, ending="_mask", required="mask")
    assert names(pairs) == {"a.rf.1.jpg": "a.rf.1_mask.png"}


def test_a_mask_gives_its_numbers(tmp_path):
    palette = Image.fromarray(MASK)
    palette.putpalette(np.random.default_rng(0).bytes(768))
    palette.save(tmp_path / "palette.png")
    Image.fromarray(MASK).convert("RGB").save(tmp_path / "grey.png")
    np.save(tmp_path / "array.npy", MASK)
    for name in "palette.png", "grey.png", "array.npy":
        assert np.array_equal(read_mask(tmp_path / name), MASK)
    Image.fromarray(MASK * np.uint16(1000)).save(tmp_path / "deep.png")
    assert read_mask(tmp_path / "deep.png").max() == 11000
    for name, message in ("colour.png", "in colour"), ("blurred.jpg", "is a JPEG"):
        palette.convert("RGB").save(tmp_path / name)
        with pytest.raises(UserError, match=message):
            read_mask(tmp_path / name)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_the_table_of_turns_agrees_with_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(MASK).save(tmp_path / "a.png", exif=exif)
    transposed, across, down = EXIF_TURNS[ImageFile(tmp_path / "a.png").orientation]
    turned = (MASK.T if transposed else MASK)[:: -1 if down else 1, :: -1 if across else 1]
    with Image.open(tmp_path / "a.png") as image:
        assert np.array_equal(turned, ImageOps.exif_transpose(image))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_takes_only_the_memory_of_its_file(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("é\r\n猫".encode(encoding))
    tracemalloc.start()
    text = file_io.read_text(tmp_path / "a.txt", 2**33)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert text == "é\n猫" and peak < 2**20


def test_text_in_another_encoding_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes("un café".encode("latin1"))
    with pytest.raises(UserError, match=r"a.txt is not UTF-8 text, near .*un caf"):
        file_io.read_text(tmp_path / "a.txt")
