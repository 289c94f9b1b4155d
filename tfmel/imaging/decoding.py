"""Decoding an image of any supported format to upright 8-bit sRGB."""

import io
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from tfmel.imaging.dicom_jpeg import register_plugin
from tfmel.utils.errors import UserError, import_optional

DICOM_SUFFIXES = (".dcm", ".dicom")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".jp2"),
    *(".avif", ".heic", ".heif", *DICOM_SUFFIXES),
)
FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "JPEG2000", "AVIF")
MAX_PIXELS = 80_000_000
TOO_LARGE_MESSAGE = f"more than the limit of {MAX_PIXELS // 10**6} million pixels"
BIT_DEPTHS = (8, 10, 12, 14, 16, 20, 24, 31, 32)
TIFF_SAMPLE_FORMAT_TAG, TIFF_UNSIGNED = 339, (1,)
PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
SRGB_TOLERANCE = 2  # levels of 255
DICOM_MAGIC, DICOM_MAGIC_RANGE = b"DICM", slice(128, 132)

ImageSource = Path | bytes | Image.Image

# Pillow's own warning starts above MAX_PIXELS, so it would only repeat the error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class InvalidImageError(Exception):
    """An image cannot be used. The message gives the reason."""


def decode_image(source: ImageSource, min_side: int) -> tuple[Image.Image, tuple[int, int]]:
    """Return `source` as upright sRGB, and its full size. A JPEG is decoded at a reduced size of at least `min_side`.

    Raises:
        InvalidImageError: The image cannot be decoded or exceeds `MAX_PIXELS`.
    """
    try:
        with _open_image(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InvalidImageError(TOO_LARGE_MESSAGE)
            longer, shorter = max(image.size), min(image.size)
            image.draft("RGB", (min_side, min_side))
            ImageOps.exif_transpose(image, in_place=True)
            return _convert_to_srgb(image), (longer, shorter) if image.width >= image.height else (shorter, longer)
    except UserError:
        raise
    except UnidentifiedImageError as error:
        raise InvalidImageError("not a JPEG, PNG, TIFF, WebP, BMP, GIF, AVIF, HEIC or DICOM image") from error
    except Image.DecompressionBombError as error:
        raise InvalidImageError(TOO_LARGE_MESSAGE) from error
    except Exception as error:  # decoders report damage with many exception types
        raise InvalidImageError(" ".join(str(error).split())) from error


def _open_image(source: ImageSource) -> Image.Image:
    if isinstance(source, Image.Image):
        if source.width * source.height > MAX_PIXELS:
            raise InvalidImageError(TOO_LARGE_MESSAGE)
        return ImageOps.exif_transpose(source)  # a copy, so the caller's image is neither changed nor closed
    if isinstance(source, Path) and source.suffix.lower() in DICOM_SUFFIXES:
        return _open_dicom(source)
    if isinstance(source, bytes) and source[DICOM_MAGIC_RANGE] == DICOM_MAGIC:
        return _open_dicom(io.BytesIO(source))
    try:
        return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS)
    except UnidentifiedImageError:
        content = source if isinstance(source, bytes) else source.read_bytes()
        if content[4:8] != b"ftyp":  # phones also give HEIC files the extension .jpg
            raise
    import_optional("pi_heif", "Reading HEIC images", "pi-heif").register_heif_opener()
    return Image.open(io.BytesIO(content), formats=("HEIF",))


def scale_to_uint8(values: np.ndarray) -> np.ndarray:
    """Scale `values` to 8 bits from the range that they use, since files often declare a far wider one.

    That is 0 to 1 for small floats, the minimum to the maximum if any value is negative, and otherwise the smallest of
    `BIT_DEPTHS` that holds the maximum.
    """
    values = np.nan_to_num(values, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind == "f" and low > -0.5 and high < 1.5:  # resampling overshoots the range a little
        return _rescale(values, 0, 1)
    if low < 0 or high >= 2 ** BIT_DEPTHS[-1]:
        return _rescale(values, low, high)
    return (values // 2 ** next(depth - 8 for depth in BIT_DEPTHS if high < 2**depth)).astype("uint8")


def _rescale(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.rint(((values.astype("float32") - low) * (255 / ((high - low) or 1))).clip(0, 255)).astype("uint8")


@lru_cache(32)
def _build_srgb_transform(profile_bytes: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from an ICC profile to sRGB, or None if the profile is equivalent to sRGB or invalid."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
        mode = PROFILE_MODES[profile.profile.xcolor_space.strip()]
        # Threads share the transform, which is safe only without its one-pixel cache.
        transform = ImageCms.buildTransform(
            profile, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, KeyError, ImageCms.PyCMSError):  # image viewers ignore an invalid profile too
        return None
    colours = (np.indices((6, 6, 6)).reshape(3, 1, -1).T * 40 + 30).astype("uint8")
    probe = Image.fromarray(colours).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > SRGB_TOLERANCE else None


def _convert_to_srgb(image: Image.Image) -> Image.Image:
    profile, is_grey = image.info.get("icc_profile"), Image.getmodebase(image.mode) == "L"
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion would clip these
        values = np.asarray(image)
        if (
            image.mode == "I"
            and getattr(image, "tag_v2", {}).get(TIFF_SAMPLE_FORMAT_TAG, TIFF_UNSIGNED) == TIFF_UNSIGNED
        ):
            values = values.view("uint32")
        image = Image.fromarray(scale_to_uint8(values))
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getbbox():  # some programs fill an unused fourth channel with zeros
            # On black, like the surround of a dermatoscope.
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
    transform = _build_srgb_transform(profile) if isinstance(profile, bytes) else None
    if transform and transform.input_mode == ("L" if is_grey else "CMYK" if image.mode == "CMYK" else "RGB"):
        return transform.apply(image.convert(transform.input_mode))
    return image if image.mode == "RGB" else image.convert("RGB")


def _apply_dicom_window(pixels: Any, values: np.ndarray, dicom: Any) -> np.ndarray:
    """Return grey `values` in 8 bits, through the window or lookup table of `dicom` if it has one."""
    if not dicom.get("VOILUTSequence") and (dicom.get("WindowCenter") in (None, "") or not dicom.get("WindowWidth")):
        return scale_to_uint8(values)
    values = pixels.apply_modality_lut(values, dicom)
    if dicom.get("VOILUTSequence"):
        # pydicom computes the indices in the type of the table's entries, so they would overflow.
        lut = dicom.VOILUTSequence[0]
        _, first_value, bit_depth = lut.LUTDescriptor
        entries = np.frombuffer(lut.LUTData, "<u2") if isinstance(lut.LUTData, bytes) else np.array(lut.LUTData)
        if entries.size < lut.LUTDescriptor[0]:  # 8-bit entries, two to a word
            entries = entries.astype("<u2").view("uint8")
        return _rescale(entries.take(values.astype("int64") - first_value, mode="clip"), 0, 2**bit_depth - 1)
    with np.errstate(over="ignore"):
        low, high = pixels.apply_voi_lut(np.array([-(2**31), 2**31]), dicom).tolist()
        return _rescale(pixels.apply_voi_lut(values, dicom), low, high)


def _open_dicom(file: Path | io.BytesIO) -> Image.Image:
    """Return the first frame of the DICOM `file`."""
    pydicom = import_optional("pydicom", "Reading DICOM", "pydicom>=3")
    pixels = import_optional("pydicom.pixels", "Reading DICOM in the right colours", "pydicom>=3")
    dicom = pydicom.dcmread(file)
    if dicom.Rows * dicom.Columns > MAX_PIXELS:
        raise InvalidImageError(TOO_LARGE_MESSAGE)
    photometric, syntax = dicom.PhotometricInterpretation, dicom.file_meta.TransferSyntaxUID
    image: Image.Image
    if syntax == pydicom.uid.JPEGBaseline8Bit and photometric.startswith("YBR"):
        # ISIC's DICOMs wrap an ordinary JPEG, which can be decoded at reduced size.
        image = Image.open(io.BytesIO(next(pydicom.encaps.generate_frames(dicom.PixelData))), formats=FORMATS)
    else:
        plugin = register_plugin(decoder := pixels.get_decoder(syntax))
        if not decoder.is_available:
            raise UserError(f"Reading {syntax.name} DICOM needs a decoder: pip install 'pylibjpeg[openjpeg]'")
        values = pixels.pixel_array(dicom, index=0, decoding_plugin=plugin)
        if photometric.startswith("MONOCHROME"):
            values = _apply_dicom_window(pixels, values, dicom)
        else:
            values = scale_to_uint8(pixels.apply_color_lut(values, dicom) if photometric == "PALETTE COLOR" else values)
        image = Image.fromarray(255 - values if photometric == "MONOCHROME1" else values)
    if dicom.get("ICCProfile"):
        image.info["icc_profile"] = dicom.ICCProfile
    return image
