"""The same made-up images on many scales, for which the stored image models have logits."""

import numpy as np
import pydicom
from PIL import Image

LEVELS = np.arange(512).reshape(2, 16, 16) * np.array([1, 37])[:, None, None] % 256
ARRAYS = {
    "bytes": np.uint8(LEVELS),
    "unit": LEVELS / 255,
    "signed-unit": np.float32(LEVELS / 127.5 - 1),
    "float-bytes": np.float32(LEVELS),
    "dark-float": LEVELS / 300,
    "integers": np.int64(LEVELS),
    "mask": np.int64(LEVELS > 99),
    "bytes-in-16": np.uint16(LEVELS),
    "12-in-16": np.uint16(LEVELS * 16),
    "words": np.uint16(LEVELS * 257),
}
PICTURES = {
    "png-16": np.uint16(LEVELS[1] * 251),
    "png-12-in-16": np.uint16(LEVELS[1] * 16),
    "png-alpha": np.uint8(LEVELS.transpose(1, 2, 0)),
}
RESCALES = {"negative": (1, 0), "rescaled-negative": (2, -100)}


def write_scans(folder):
    """Each `.npz` file and each folder is one input."""
    for name, x in ARRAYS.items():
        np.savez(folder / name, x=x)
    for name, values in PICTURES.items():
        (folder / name).mkdir()
        Image.fromarray(values).save(folder / name / "1.png")
    for name, (slope, intercept) in RESCALES.items():
        file = pydicom.Dataset()
        file.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
        file.set_pixel_data(np.uint16(LEVELS[1] * 8), "MONOCHROME1", 12)
        file.RescaleSlope, file.RescaleIntercept = slope, intercept
        (folder / name).mkdir()
        file.save_as(folder / name / "1.dcm", enforce_file_format=True)
