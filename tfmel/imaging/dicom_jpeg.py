"""A pydicom decoder plugin for lossless JPEG, 12-bit JPEG and JPEG-LS, backed by imagecodecs.

Of pydicom's own plugins for these, pylibjpeg-libjpeg is under the GPL and GDCM aborts the process on damaged data.
"""

import threading
from contextlib import suppress
from typing import Any

from tfmel.utils.errors import import_optional

PLUGIN_LABEL = "tfmel"
JPEG_SYNTAXES = tuple(f"1.2.840.10008.1.2.4.{number}" for number in (51, 57, 70))  # extended, lossless, lossless SV1
JPEG_LS_SYNTAXES = tuple(f"1.2.840.10008.1.2.4.{number}" for number in (80, 81))  # lossless, near-lossless
_registration_lock = threading.Lock()  # `add_plugin` is not thread-safe


def is_available(uid: str) -> bool:
    """Return whether the plugin decodes the transfer syntax `uid`. pydicom requires this name."""
    return uid in JPEG_SYNTAXES + JPEG_LS_SYNTAXES


def register_plugin(decoder: Any) -> str:
    """Add the plugin to pydicom's `decoder` and return its label, or the empty string for another transfer syntax."""
    if not is_available(decoder.UID):
        return ""
    import_optional("imagecodecs", f"Reading {decoder.UID.name} DICOM")
    with _registration_lock, suppress(ValueError):  # raised if the plugin is already registered
        decoder.add_plugin(PLUGIN_LABEL, (__name__, decode_frame.__name__))
    return PLUGIN_LABEL


def decode_frame(encoded: bytes, runner: Any) -> bytearray:
    """Return the interleaved samples of the frame `encoded`, and record their layout in pydicom's `runner`."""
    import imagecodecs

    if runner.transfer_syntax in JPEG_LS_SYNTAXES:
        values = imagecodecs.jpegls_decode(encoded)
    else:
        # Equal colour spaces disable conversion, which pydicom does by the photometric interpretation.
        colour_space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(encoded, colorspace=colour_space, outcolorspace=colour_space)
    if values.ndim == 3 and values.shape[:2] != (runner.rows, runner.columns):  # JPEG-LS without interleaving
        values = values.transpose(1, 2, 0)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return bytearray(values.tobytes())
