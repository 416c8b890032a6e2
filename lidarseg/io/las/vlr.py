"""Variable-length records (VLRs) and extended ones (EVLRs), kept as bytes."""

import struct
from dataclasses import dataclass

from lidarseg.io.las.extra_bytes import decode_las_string

VLR_HEADER = struct.Struct("<H16sHH32s")  # reserved, user ID, record ID, payload size, description
EVLR_HEADER = struct.Struct("<H16sHQ32s")
MAX_VLR_BYTES = 0xFFFF

VlrKey = tuple[str, int]
"""A user ID and a record ID."""

CLASS_LOOKUP_KEY = ("LASF_Spec", 0)
EXTRA_BYTES_KEY = ("LASF_Spec", 4)
WAVEFORM_KEY = ("LASF_Spec", 65535)
WKT_KEY = ("LASF_Projection", 2112)
GEO_KEY_DIRECTORY_KEY = ("LASF_Projection", 34735)
GEO_DOUBLE_PARAMS_KEY = ("LASF_Projection", 34736)
GEO_ASCII_PARAMS_KEY = ("LASF_Projection", 34737)
LIBLAS_WKT_KEY = ("liblas", 2112)
PDAL_WKT2_KEY = ("LASF_Projection", 4224)
PDAL_PROJJSON_KEY = ("PDAL", 4225)
LASZIP_KEY = ("laszip encoded", 22204)
LASTOOLS_INDEX_KEY = ("LAStools", 30)
COPC_USER_ID = "copc"
PROVENANCE_KEY = ("lidarseg", 1)


@dataclass(frozen=True)
class Vlr:
    """One VLR or EVLR. `data` is a view of the mapped file if it is large."""

    user_id: bytes
    record_id: int
    data: bytes | memoryview
    description: bytes = b""
    reserved: int = 0

    @classmethod
    def from_key(cls, key: VlrKey, data: bytes, description: str = "") -> "Vlr":
        user_id, record_id = key
        return cls(user_id.encode(), record_id, data, description.encode())

    @property
    def key(self) -> VlrKey:
        return decode_las_string(self.user_id), self.record_id

    @property
    def has_waveforms(self) -> bool:
        return self.record_id == WAVEFORM_KEY[1] and self.user_id.startswith(b"LAS")  # Leica writes "LAS_Spec"

    def pack_header(self, header_struct: struct.Struct) -> bytes:
        """Return the bytes that precede `data`. `header_struct` is `VLR_HEADER` or `EVLR_HEADER`."""
        return header_struct.pack(self.reserved, self.user_id, self.record_id, len(self.data), self.description)
