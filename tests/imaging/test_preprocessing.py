import io
from pathlib import Path

import numpy as np
import pytest
from helpers import generate_image
from PIL import Image, ImageCms, ImageOps

from tfmel.imaging.decoding import InvalidImageError
from tfmel.imaging.preprocessing import preprocess_image

WIDE_IMAGE = generate_image(0, 240).crop((0, 30, 240, 210))


def read_pixels(source, size=60):
    return np.asarray(Image.open(io.BytesIO(preprocess_image(source, size).jpeg))).astype(int)


def assert_close(actual, image, tolerance=2.5):
    assert np.abs(actual - np.asarray(ImageOps.fit(image.convert("RGB"), actual.shape[:2]))).mean() < tolerance


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *[(f"a.{suffix}", "RGB") for suffix in ("jpg", "JPEG", "png", "TIF", "webp", "bmp", "avif")],
        *[("a.png", mode) for mode in ("L", "P", "RGBA", "LA")],
        *[("a.jpg", "L"), ("a.jpg", "CMYK"), ("a.tiff", "CMYK")],
    ],
)
def test_preprocess_image_crops_centre_square_in_every_mode(tmp_path, name, mode):
    image = WIDE_IMAGE.convert(mode)
    image.save(tmp_path / name, quality=95) if "TIF" not in name.upper() else image.save(tmp_path / name)
    assert_close(read_pixels(tmp_path / name), image)


@pytest.mark.parametrize("name", ["a.png", "a.tiff"])
def test_preprocess_image_scales_16_bit_pixels(tmp_path, name):
    Image.fromarray(np.asarray(WIDE_IMAGE.convert("L")).astype("uint16") * 257).save(tmp_path / name)
    assert_close(read_pixels(tmp_path / name), WIDE_IMAGE.convert("L"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff"])
def test_preprocess_image_applies_exif_orientation(tmp_path, orientation, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    WIDE_IMAGE.save(tmp_path / name, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / name))
    assert_close(read_pixels(tmp_path / name), upright)
    preprocessed = preprocess_image(tmp_path / name, 60)
    assert (preprocessed.width, preprocessed.height) == upright.size


def test_preprocess_image_upscales_small_image(tmp_path):
    small = WIDE_IMAGE.resize((12, 8))
    small.save(tmp_path / "a.png")
    assert_close(read_pixels(tmp_path / "a.png"), small)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_preprocess_image_rejects_oversized_image_before_decoding(tmp_path):
    Image.new("1", (10_000, 9_000)).save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])  # nothing is left to decode
    with pytest.raises(InvalidImageError, match="80 million pixels"):
        preprocess_image(tmp_path / "a.png", 60)


def test_preprocess_image_matches_dicom_to_its_jpeg(data):
    pytest.importorskip("pydicom")
    for name in ("ISIC_0149527", "ISIC_0151200"):
        difference = read_pixels(data / "dicom" / f"{name}.dcm", 96) - read_pixels(
            data / "fullsize" / f"{name}.jpg", 96
        )
        assert np.abs(difference).mean() < 1


@pytest.mark.parametrize("colours", ["RGB", "MONOCHROME1"])
def test_preprocess_image_reads_uncompressed_dicom(tmp_path, colours):
    pydicom = pytest.importorskip("pydicom")
    dicom = pydicom.Dataset()
    dicom.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    if colours == "RGB":
        dicom.set_pixel_data(np.asarray(WIDE_IMAGE), colours, 8)
    else:
        dicom.set_pixel_data(4095 - np.asarray(WIDE_IMAGE.convert("L")).astype("uint16") * 16, colours, 12)
    dicom.save_as(tmp_path / "a.DCM", enforce_file_format=True)
    assert_close(read_pixels(tmp_path / "a.DCM"), WIDE_IMAGE if colours == "RGB" else WIDE_IMAGE.convert("L"))


GREY = np.asarray(WIDE_IMAGE.convert("L"))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        ("int32", 1),
        ("int32", 257),
        ("int32", 2**23),
        ("uint16", 16),
        ("float32", 1 / 255),
        ("float32", 1),
        ("float32", 257),
    ],
)
def test_preprocess_image_scales_deep_tiff_from_its_used_range(tmp_path, dtype, scale):
    Image.fromarray(GREY.astype(dtype) * scale).save(tmp_path / "a.tif")
    assert_close(read_pixels(tmp_path / "a.tif"), Image.fromarray(GREY))


def test_preprocess_image_ignores_alpha_channel_of_zeros(tmp_path):
    (image := WIDE_IMAGE.copy()).putalpha(0)
    image.save(tmp_path / "a.tif")
    assert_close(read_pixels(tmp_path / "a.tif"), WIDE_IMAGE)


@pytest.mark.parametrize("name", ["a.heic", "a.jpg"])
def test_preprocess_image_reads_heic_under_any_extension(tmp_path, name):
    pytest.importorskip("pillow_heif").from_pillow(WIDE_IMAGE).save(tmp_path / name, quality=95)
    assert_close(read_pixels(tmp_path / name), WIDE_IMAGE)


SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# Swapping the tags of two primaries gives a profile whose conversion to sRGB swaps red and blue.
BGR_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_preprocess_image_applies_icc_profile(tmp_path, name):
    Image.fromarray(np.asarray(WIDE_IMAGE)[..., ::-1]).save(tmp_path / name, icc_profile=BGR_PROFILE)
    assert_close(read_pixels(tmp_path / name), WIDE_IMAGE)


@pytest.mark.parametrize("profile", [SRGB_PROFILE, b"not a profile"], ids=["sRGB", "invalid"])
def test_preprocess_image_is_unchanged_by_srgb_or_invalid_profile(tmp_path, profile):
    WIDE_IMAGE.save(tmp_path / "a.png", icc_profile=profile)
    WIDE_IMAGE.save(tmp_path / "b.png")
    assert preprocess_image(tmp_path / "a.png", 60).jpeg == preprocess_image(tmp_path / "b.png", 60).jpeg


@pytest.mark.parametrize(
    ("values", "attributes"),
    [
        (GREY.astype("uint16") * 4, {}),
        (GREY.astype("uint16") + 20000, {"WindowCenter": 20128, "WindowWidth": 256}),
        (
            GREY.astype("int16") - 500,
            {"WindowCenter": 156, "WindowWidth": 512, "RescaleSlope": 2, "RescaleIntercept": 900},
        ),
    ],
    ids=["no window", "window", "rescaled window"],
)
def test_preprocess_image_scales_16_bit_grey_dicom(tmp_path, values, attributes):
    pydicom = pytest.importorskip("pydicom")
    dicom = pydicom.Dataset()
    dicom.update({"SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage, **attributes})
    dicom.set_pixel_data(values, "MONOCHROME2", 16)
    dicom.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert_close(read_pixels(tmp_path / "a.dcm"), Image.fromarray(GREY))


def test_preprocess_image_reads_lossless_jpeg_dicom():
    pytest.importorskip("imagecodecs")
    directory = Path(pytest.importorskip("pydicom").__file__).parent / "data/test_files"
    lossless, run_length = (read_pixels(directory / name) for name in ("SC_rgb_jpeg_gdcm.dcm", "SC_rgb_rle.dcm"))
    assert np.array_equal(lossless, run_length) and lossless.std() > 50


@pytest.mark.parametrize("name", ["MR_small_jpeg_ls_lossless.dcm", "MR_small_jp2klossless.dcm"])
def test_preprocess_image_reads_lossless_16_bit_dicom(name):
    pytest.importorskip("imagecodecs")
    directory = Path(pytest.importorskip("pydicom").__file__).parent / "data/test_files"
    assert np.array_equal(read_pixels(directory / name), read_pixels(directory / "MR_small.dcm"))


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize(("bit_depth", "first_value"), [(8, 1000), (12, 0), (16, -100)])
def test_preprocess_image_applies_dicom_lookup_table(tmp_path, bit_depth, first_value, is_binary):
    pydicom = pytest.importorskip("pydicom")
    dicom, lut = pydicom.Dataset(), pydicom.Dataset()
    entries = ((np.arange(1024) / 1023) ** 2 * (2**bit_depth - 1)).astype("<u2")
    lut.add_new("LUTDescriptor", "SS", [len(entries), first_value, bit_depth])
    lut.add_new("LUTData", *(("OW", entries.tobytes()) if is_binary else ("US", entries.tolist())))
    dicom.update({"SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage, "VOILUTSequence": [lut]})
    dicom.set_pixel_data(GREY.astype("int16") * 4 + first_value, "MONOCHROME2", 16)
    dicom.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert_close(read_pixels(tmp_path / "a.dcm"), Image.fromarray((GREY.astype(int) ** 2 // 255).astype("uint8")))


@pytest.mark.parametrize("mode", ["L", "LA"])
def test_preprocess_image_applies_grey_icc_profile(tmp_path, mode):
    linear_curve = b"curv" + bytes(8)
    tags = (1).to_bytes(4) + b"kTRC" + (144).to_bytes(4) + len(linear_curve).to_bytes(4) + linear_curve
    profile = (128 + len(tags)).to_bytes(4) + SRGB_PROFILE[4:128].replace(b"RGB ", b"GRAY") + tags
    Image.fromarray(GREY).convert(mode).save(tmp_path / "a.png", icc_profile=profile)
    expected = (255 * (1.055 * (GREY / 255) ** (1 / 2.4) - 0.055)).clip(0).astype("uint8")
    assert_close(read_pixels(tmp_path / "a.png"), Image.fromarray(expected))
