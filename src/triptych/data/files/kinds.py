"""Tells a file's kind by its name."""

from collections.abc import Iterable
from pathlib import Path

from triptych.data.files.archives import is_archive, plain_name
from triptych.errors import InputError

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
    | {".heic", ".heif"}
)
WORKBOOKS = frozenset({".xlsx", ".xlsm"})
BINARY_TABLES = WORKBOOKS | {".parquet", ".arrow", ".feather", ".npz"}
JSON_TABLES = frozenset({".json", ".jsonl", ".ndjson"})
TABLE_SUFFIXES = BINARY_TABLES | JSON_TABLES | {".csv", ".tsv", ".tab"}

_AS_A_TABLE, _AS_ARRAYS = "save it as CSV, Parquet or xlsx", "save its arrays as .npz, or its rows as Parquet"
_UNSUPPORTED = {
    ".7z .rar": ("an archive of a kind that cannot be unpacked here", "unpack it yourself"),
    ".xls .ods .numbers": ("a workbook in another format than .xlsx", "save it as CSV or xlsx"),
    ".pdf .doc .docx .odt .ppt .pptx .epub": ("a PDF, office or e-book file", "save its text as .txt"),
    ".pkl .pickle .pth .joblib": ("a pickle, whose loading could run code", _AS_ARRAYS),
    ".npy": ("a single NumPy array", "save the images and their labels together, with numpy.savez"),
    ".h5 .hdf5": ("an HDF5 file", _AS_ARRAYS),
    ".mat": ("a MATLAB file", _AS_ARRAYS),
    ".tfrecord .tfrecords .tfrec": ("a TFRecord file", _AS_ARRAYS),
    ".db .sqlite .sqlite3": ("an SQLite database", _AS_A_TABLE),
    ".sav .dta .sas7bdat .rds .rdata": ("a statistics package's own file", _AS_A_TABLE),
    ".dcm .nii": ("a DICOM or NIfTI image", "convert it to PNG or TIFF"),
    ".wav .mp3 .flac .ogg .mp4 .avi .mov": ("sound or video", "give texts or images"),
    "-ubyte": ("in MNIST's IDX format", "give --data.path torchvision:MNIST, or save its arrays as .npz"),
}
_BY_ENDING = {ending: words for endings, words in _UNSUPPORTED.items() for ending in endings.split()}


def suffix_of(path: Path) -> str:
    """Returns the suffix in lower case, ignoring compression: `a.CSV.gz` gives ".csv"."""
    return Path(plain_name(path).lower()).suffix


def is_table(path: Path) -> bool:
    return suffix_of(path) in TABLE_SUFFIXES and not path.is_dir()


def is_text_file(file: Path) -> bool:
    suffix = suffix_of(file)
    return not (suffix in IMAGE_SUFFIXES or suffix in BINARY_TABLES or _unsupported(file) or is_archive(file))


def refuse_unsupported(files: Iterable[Path]) -> None:
    """Raises an error for the first file that has a known but unsupported format, or is an archive."""
    for file in files:
        if words := _unsupported(file):
            raise InputError(f"{file} is {words[0]}, and is not supported: {words[1]}.")
        if is_archive(file):
            raise InputError(f"{file} is an archive among other files: give its own path, or unpack it where it is.")


def _unsupported(file: Path) -> tuple[str, str] | None:
    return _BY_ENDING.get("-ubyte" if plain_name(file).endswith("-ubyte") else suffix_of(file))
