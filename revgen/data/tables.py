"""Hugging Face data sets, in parquet files or on the hub. Each row is presented as a `File`."""

import importlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from revgen.data.decoding import File
from revgen.data.labels import label_column
from revgen.data.listing import skip_note
from revgen.errors import RevgenError, import_extra
from revgen.storage import hub

ROWS_AT_A_TIME = 64


def parquet_rows(path: Path, prefix: str, skipped: list[str]) -> Iterator[File]:
    """Yield a parquet file's images, named from `prefix`. A file without any goes to `skipped`."""
    datasets = import_extra("datasets", "datasets", f"Reading {path}")
    pyarrow, parquet = map(importlib.import_module, ("pyarrow", "pyarrow.parquet"))
    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
            features = datasets.Features.from_arrow_schema(table.schema_arrow)
            if columns := _columns(features, table.schema_arrow):
                batches = table.iter_batches(ROWS_AT_A_TIME, columns=columns)
                yield from _rows(batches, features, columns, prefix)
            else:
                skipped.append(skip_note(prefix[:-1] or path.name, "it has no column of images"))
    except (pyarrow.ArrowException, OSError) as error:
        raise RevgenError(f"Cannot read {path} ({error}). Copy it again.") from error


def from_hub(address: str) -> Any:
    """Load the splits of hf://OWNER/NAME or hf://OWNER/NAME/CONFIG, downloading them once."""
    datasets = import_extra("datasets", "datasets", f"Reading {address}")
    parts = address.removeprefix(hub.PREFIX).removeprefix("datasets/").strip("/").split("/")
    if len(parts) not in (2, 3):
        raise RevgenError(f"{address} names no data set. Write {hub.PREFIX}OWNER/NAME.")
    try:
        return datasets.load_dataset("/".join(parts[:2]), *parts[2:])
    except Exception as error:  # The exception types depend on the hub client's version.
        raise RevgenError(
            f"Cannot load {address}: {' '.join(str(error).split())} Check its name and the "
            f"connection. One configuration of several is named as {hub.PREFIX}OWNER/NAME/CONFIG."
        ) from error


def hub_rows(address: str, splits: Any) -> Iterator[File]:
    """Yield the images of all splits, named as if each split were a folder."""
    embedded = importlib.import_module("datasets.table").embed_table_storage
    for name, split in splits.items():
        if not (columns := _columns(split.features, split.features.arrow_schema)):
            raise RevgenError(f"{address} has no column of images, only {list(split.features)}.")
        batches = split.select_columns(columns).with_format("arrow").iter(ROWS_AT_A_TIME)
        yield from _rows(map(embedded, batches), split.features, columns, f"{name}/")


def _columns(features: Any, schema: Any) -> list[str]:
    """Return [image column, label column], or [image column], or [] if there are no images."""
    images = [field.name for field in schema if "binary" in str(field.type)]
    classes = [name for name, feature in features.items() if hasattr(feature, "names")]
    label = label_column(features) or next(iter(classes), None)
    images.sort(key=lambda name: name not in ("image", "img"))
    return images and [images[0], *([label] if label else [])]


def _rows(batches: Iterable[Any], features: Any, columns: list[str], prefix: str) -> Iterator[File]:
    names = getattr(features[columns[-1]], "names", ())
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    for number, row in enumerate(rows):
        image, label = row[columns[0]], row[columns[1]] if columns[1:] else None
        content = (image.get("bytes") if isinstance(image, dict) else image) or b""
        if isinstance(label, int) and 0 <= label < len(names):
            label = names[label]
        yield File(f"{prefix}row {number}", content, len(content), label, is_row=True)
