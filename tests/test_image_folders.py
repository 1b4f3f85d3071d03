"""Folders, zips, manifests and image files as people have them."""

import io
import os
import shutil
import unicodedata
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import write_classes
from PIL import Image, JpegImagePlugin

import fewstep
from fewstep.data.images import decoding, folders, manifest, sources
from fewstep.data.tables.table_files import open_table
from fewstep.inputs.images.format import ImageFormat
from fewstep.resizing import SQUARE, Resize

INPUTS = ImageFormat(16, 3, invert=False, resize=SQUARE)
RAMP = np.arange(256).reshape(16, 16)
NFC, NFD = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


def counts(path, strict=True):
    return {name: len(files) for name, files in folders.list_classes(Path(path), strict)[0].items()}


def both_forms(folder):
    return folder, Path(shutil.make_archive(folder, "zip", folder.parent, folder.name))


def labels_of(table, rows):
    table.write_text("path,label\n" + "".join(f"{path},{label}\n" for path, label in rows), encoding="utf-8")
    return {name: len(files) for name, files in manifest.list_classes(open_table(table), "").items()}


def test_folders_inside_a_class_belong_to_it(tmp_path):
    data = write_classes(tmp_path / "data", ["cat", "cat/2023", "cat/2024/05", "dog/2023", "dog/2024", "eel/x"], 1)
    (data / "cat" / "2025").mkdir()
    for path in both_forms(data):
        assert counts(path) == {"cat": 3, "dog": 2, "eel/x": 1}


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["cat/2023", "cat/2024", "dog"], "cat/2023 and cat/2024 may be one class or two"),
        (["birds", "birds/robin", "birds/wren", "dog"], "birds may be one class or several"),
    ],
)
def test_folders_that_may_be_one_class_or_several_are_refused(names, words, tmp_path):
    with pytest.raises(fewstep.FewstepError, match=words):
        counts(write_classes(tmp_path, names, 1))


def test_thumbnails_and_bins_are_no_classes_and_a_calibre_is_one(tmp_path, caplog):
    junk = ["@eaDir/a", "9mm/@eaDir/0.png", "#recycle", "$RECYCLE.BIN/S-1", "9mm/.@__thumb", ".Trash-1000/files"]
    data = write_classes(tmp_path / "data", [".22 calibre", "9mm", *junk], 2)
    for path in both_forms(data):
        assert counts(path) == {".22 calibre": 2, "9mm": 2}
    assert caplog.text == ""
    write_classes(data, [".old"], 1)
    assert counts(data) == {".22 calibre": 2, "9mm": 2}
    assert ".old" in caplog.text


@pytest.mark.parametrize("name", ["unmounted", "a/gone.png"])
def test_a_dangling_link_is_named(name, tmp_path):
    (write_classes(tmp_path, "ab", 1) / name).symlink_to(tmp_path / "nowhere")
    with pytest.raises(fewstep.FewstepError, match=f"{Path(name).name}: it is a link to .*nowhere"):
        counts(tmp_path)
    assert sum(isinstance(pixels, fewstep.FewstepError) for _, pixels in INPUTS.read(tmp_path)) == 1


def test_an_image_is_read_whatever_its_suffix(tmp_path):
    data = write_classes(tmp_path / "data", "ab", 1)
    kinds = {"1.jfif": "JPEG", "2.JPE": "JPEG", "3.ppm": "PPM", "4.gif": "GIF", "5": "PNG", "6.jpg_large": "WEBP"}
    for number, (name, kind) in enumerate(kinds.items(), 1):
        Image.new("RGB", (9, 9), (30 * number,) * 3).save(data / "a" / name, kind)
    (data / "a" / "notes").write_text("BMW, and a P1 engine")
    for path in both_forms(data):
        adapted = INPUTS.read_support(path, None, "").values
        assert np.array_equal(adapted, [pixels for _, pixels in INPUTS.read(path)])
        assert adapted[1:7].mean((1, 2, 3)) == pytest.approx([30, 60, 90, 120, 150, 180], abs=1.5)


def test_a_format_that_is_not_read_is_refused_unless_it_has_been_converted(tmp_path):
    Image.new("RGB", (9, 9)).save(write_classes(tmp_path, "ab", 1) / "a" / "shot.NEF", "TIFF")
    with pytest.raises(fewstep.FewstepError, match=r"shot\.NEF.*JPEG or PNG"):
        counts(tmp_path)
    Image.new("RGB", (9, 9)).save(tmp_path / "a" / "shot.jpg")
    assert counts(tmp_path) == {"a": 2, "b": 1}


def test_short_names_in_two_cases_are_two_classes_but_are_never_split(tmp_path):
    write_classes(tmp_path, ["CO", "Co", "no", "No", "No/more"], 2)
    assert sorted(folders.list_classes(tmp_path, strict=True)[0]) == ["CO", "Co", "No"]
    with pytest.raises(fewstep.FewstepError, match="has both 'CO' and 'Co'"):
        folders.list_classes(tmp_path)


def test_spellings_of_a_name_are_one_class_but_letters_are_not(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for name in ("ann/1", "Ann/1", "Ann/2", f"{NFD}/1", f"{NFD}/2", f"{NFC}/3", "a/1", "A/1"):
            archive.writestr(f"{name}.png", b"")
    assert counts(tmp_path / "data.zip") == {"Ann": 3, NFC: 3, "a": 1, "A": 1}


def test_a_manifest_finds_a_file_however_its_name_is_spelt(tmp_path):
    write_classes(tmp_path, [f"{NFD}/{NFC}", "b"], 1)
    assert labels_of(tmp_path / "m.csv", [(f"{NFC}/{NFD}/0.png", "x"), ("B\\0.PNG", "y")]) == {"x": 1, "y": 1}


def test_a_zip_in_an_unstated_encoding(tmp_path):
    archive = both_forms(write_classes(tmp_path / "data", ["@@@@", "b"], 1))[1]
    contents = archive.read_bytes()
    archive.write_bytes(contents.replace(b"@@@@/", "лиса/".encode("cp866")))
    with pytest.raises(fewstep.FewstepError, match="encoding is not stated"):
        counts(archive)
    archive.write_bytes(contents.replace(b"data/", "лиса/".encode("cp866")))
    assert counts(archive) == {"@@@@": 1, "b": 1}


def test_a_class_in_two_split_folders_leaves_the_rest_of_the_split(tmp_path):
    write_classes(tmp_path, ["train/ann", "train/bob", "val/cy", "test/Ann", "test/dee"], 2)
    classes, assigned = folders.list_classes(tmp_path)
    assert assigned == {"train": ["Ann", "bob"], "val": ["cy"], "test": ["dee"]}
    assert [file.parts[:2] for file in folders.without_held_out(classes, assigned)["Ann"]] == [("train", "ann")] * 2


def test_classes_split_afresh_do_not_train_on_the_test_folder(tmp_path):
    classes, assigned = folders.list_classes(write_classes(tmp_path, ["train/x", "train/y", "test/x", "test/y"], 1))
    kept = folders.without_held_out(classes, {"train": ["x"], "test": ["y"]})
    assert (assigned, [file.parts[0] for file in kept["x"]], len(kept["y"])) == ({}, ["train"], 2)


def test_a_photo_with_two_labels(tmp_path):
    write_classes(tmp_path, "ab", 3)
    shutil.copy(tmp_path / "a" / "1.png", tmp_path / "b" / "copy.png")
    classes, named = folders.list_classes(tmp_path)[0], r"1\.png \(a\) and .*copy\.png \(b\)"
    with pytest.raises(fewstep.FewstepError, match=named):
        INPUTS.read_support(tmp_path, None, "")
    with pytest.raises(fewstep.FewstepError, match=named):
        folders.check_one_label(classes, {"train": ["a", "b"]})
    with pytest.raises(fewstep.FewstepError, match=r"Image 1 \(0\) and Image 2 \(1\)"):
        INPUTS.read_support([RAMP.astype(np.uint8)] * 2, [0, 1], "")


def test_measurements_are_not_classes_but_a_few_grades_are(tmp_path):
    paths = [f"a/{number}.png" for number in range(4)]
    write_classes(tmp_path, "a", 4)
    with pytest.raises(fewstep.FewstepError, match=r"measurements, such as 0\.37"):
        labels_of(tmp_path / "m.csv", zip(paths, ["0.37", "0.41", "1", "0.41"], strict=True))
    with pytest.raises(fewstep.FewstepError, match="measurements"):
        INPUTS.read_support([tmp_path / path for path in paths], np.array([0.37, 0.41, 1, 2]), "")
    assert labels_of(tmp_path / "m.csv", zip(paths, ["0.5", "0.5", "1", "1"], strict=True)) == {"0.5": 2, "1": 2}


def test_an_array_file_is_not_called_a_damaged_zip(tmp_path):
    np.save(tmp_path / "x.npy", RAMP)
    with pytest.raises(fewstep.FewstepError, match="not a folder, a zip or a manifest"):
        counts(tmp_path / "x.npy")


@pytest.mark.parametrize("values", [(RAMP * 257).astype(np.uint16), np.float32(RAMP / 255), np.float32(RAMP)])
def test_deep_images_give_the_same_ramp(values, tmp_path):
    Image.fromarray(values).save(tmp_path / "ramp.tif")
    assert np.array_equal(INPUTS.pixels(tmp_path / "ramp.tif", "")[0], RAMP)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (RAMP.astype(np.uint16), "from 0 to 255, and .* 0 to 65,535"),
        ((RAMP * 16).astype(np.uint16), "from 0 to 4080"),
        ((RAMP * 200 - 1000).astype(np.int32), "from -1000 to 50000"),
        (np.float32(RAMP / 250), r"from 0 to 1\.02, and .* 0 to 1"),
        (np.float32(RAMP * 257), "from 0 to 65535"),
        (np.float32(np.where(RAMP == 9, np.nan, RAMP / 255)), "NaN"),
    ],
)
def test_an_image_that_would_be_black_or_white_is_refused_with_its_range(values, words, tmp_path):
    Image.fromarray(values).save(tmp_path / "ramp.tif")
    with pytest.raises(fewstep.FewstepError, match=words):
        INPUTS.pixels(tmp_path / "ramp.tif", "")


def test_twelve_bits_of_colour_in_a_file_of_sixteen_are_refused(tmp_path):
    def chunk(kind, contents):
        return len(contents).to_bytes(4) + kind + contents + zlib.crc32(kind + contents).to_bytes(4)

    def png(value):
        header = chunk(b"IHDR", (1).to_bytes(4) * 2 + bytes([16, 2, 0, 0, 0]))
        return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0" + value.to_bytes(2) * 3))

    assert decoding._decode(png(0x8080), 1, 1).item() == 128
    with pytest.raises(fewstep.FewstepError, match="below 4096"):
        decoding._decode(png(4095), 1, 1)


def test_a_stack_is_refused_and_a_page_with_its_preview_is_read(tmp_path):
    page = Image.fromarray(RAMP.astype(np.uint8))
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page])
    page.save(tmp_path / "page.tif", save_all=True, append_images=[page.resize((4, 4))])
    with pytest.raises(fewstep.FewstepError, match="several pages"):
        INPUTS.pixels(tmp_path / "stack.tif", "")
    assert np.array_equal(INPUTS.pixels(tmp_path / "page.tif", "")[0], RAMP)


def test_a_very_large_jpeg_is_decoded_at_a_reduced_size_unless_the_model_is_old(monkeypatch):
    stream, exif, loaded = io.BytesIO(), Image.Exif(), []
    exif[0x0112] = 6
    Image.radial_gradient("L").resize((1024, 768), box=(0, 0, 200, 100)).save(stream, "JPEG", exif=exif)
    monkeypatch.setattr(decoding, "_DRAFT_ABOVE", 1000)
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load_end", lambda image: loaded.append(image.size))
    reduced, whole = (decoding._decode(stream.getvalue(), 32, 1, resize) for resize in (SQUARE, None))
    assert loaded == [(128, 96), (1024, 768)]
    assert np.abs(reduced.astype(int) - whole).max() <= 2


def test_the_cache_follows_the_resize_and_a_file_that_keeps_its_size_and_time(tmp_path):
    def cached(resize):
        return decoding.decode_all([sources.on_disk(str(tmp_path / "a.bmp"), ())], 2, 1, resize).tolist()

    Image.fromarray(np.uint8([[0, 10, 20, 30]] * 2)).save(tmp_path / "a.bmp")
    assert cached(Resize("box")) == [[[[5, 25]] * 2]]
    assert cached(Resize("box", shortest_edge=2)) == [[[[10, 20]] * 2]]
    before = (tmp_path / "a.bmp").stat()
    Image.new("L", (4, 2), 99).save(tmp_path / "b.bmp")
    os.utime(tmp_path / "b.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "b.bmp").replace(tmp_path / "a.bmp")
    assert cached(Resize("box")) == [[[[99, 99]] * 2]]


def test_a_missing_label_is_not_a_class(tmp_path):
    paths = [f"a/{number}.png" for number in range(3)]
    write_classes(tmp_path, "a", 3)
    for labels in (["cat", "dog", "#N/A"], ["1", "2", "NaN"]):
        with pytest.raises(fewstep.FewstepError, match=f"include {labels[2]}, which is no class"):
            labels_of(tmp_path / "m.csv", zip(paths, labels, strict=True))
    assert labels_of(tmp_path / "m.csv", zip(paths, ["EU", "NA", "01"], strict=True)) == {"EU": 1, "NA": 1, "01": 1}
