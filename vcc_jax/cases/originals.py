"""The file in which `vcc data build` keeps each decoded image, mask and heat map at its own size.

It is an ArrayRecord file of .npz records. The path FILE/17 stands for its record 17.
"""

import io
from contextlib import closing
from pathlib import Path

import numpy as np

from vcc_jax.errors import UserError, machine_fault
from vcc_jax.imaging.decoded import DecodedImage

FILE_NAME = "originals.array_record"


def is_original(path: Path) -> bool:
    return path.name.isdecimal() and path.parent.name == FILE_NAME


def encode_original(decoded: DecodedImage) -> bytes:
    content = io.BytesIO()
    np.savez(content, levels=decoded.levels, lossy=decoded.lossy)
    return content.getvalue()


def decode_original(path: Path) -> DecodedImage:
    from array_record.python.array_record_module import ArrayRecordReader

    try:
        with closing(ArrayRecordReader(str(path.parent), "readahead_buffer_size:0")) as reader:
            (content,) = reader.read([int(path.name)])
    except (RuntimeError, IndexError) as error:  # How ArrayRecord reports damage.
        if machine_fault(error):
            raise
        raise UserError(f"{path.parent} is missing or damaged. Copy or build the data set again.") from error
    with np.load(io.BytesIO(content)) as parts:
        return DecodedImage(parts["levels"], lossy=bool(parts["lossy"]))
