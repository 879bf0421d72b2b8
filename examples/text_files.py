"""Reads the text that the examples train on.

A path is a file or a folder of files, each of which may be gzipped:

    .csv, .tsv      a header, and then one record a row, with commas, semicolons or tabs
    .jsonl, .json   one object a line, or an array of objects
    .txt, .md       plain text

A column's name may have capitals and spaces around it. Text is UTF-8.
Files are taken in the order of their names, so an index is the same sample on every machine.
"""

import csv
import gzip
import io
import re
import sys
from pathlib import Path

import pandas as pd

PLAIN = (".txt", ".md")
TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")

csv.field_size_limit(sys.maxsize)  # pandas reads tables through that module


def read_texts(path: Path, column: str) -> list[str]:
    """The records of tables, and the paragraphs of plain text."""
    texts = []
    for file in _files(path):
        if _kind(file) in TABLES:
            texts += [text for (text,) in _rows(file, column)]
        else:
            texts += [paragraph.strip() for paragraph in re.split(r"\n\s*\n", _content(file))]
    return _some([text for text in texts if text.strip()], path)


def read_labelled(path: Path, column: str, label: str) -> list[tuple[str, str]]:
    """Pairs of a text and its label. A plain file is one text, and its folder names the label."""
    pairs = []
    for file in _files(path):
        if _kind(file) in TABLES:
            pairs += _rows(file, column, label)
        elif file == path:
            sys.exit(f"{path} has no labels. Name a table, or a folder with a folder for each.")
        elif file.parent != path:
            pairs.append((_content(file), file.relative_to(path).parts[0]))
    return _some(
        [(text, name.strip()) for text, name in pairs if text.strip() and name.strip()], path
    )


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file()
        and _kind(file) in PLAIN + TABLES
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    )


def _kind(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _content(file: Path) -> str:
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rt", encoding="utf-8-sig") as stream:
            return stream.read()
    except (OSError, EOFError, ValueError) as error:
        sys.exit(f"{file} cannot be read as UTF-8 text: {error}")


def _rows(file: Path, *columns: str) -> list[tuple[str, ...]]:
    content = _content(file).strip("\n")
    try:
        table = _separated(content) if _kind(file) in (".csv", ".tsv") else _json(content)
    except (ValueError, csv.Error) as error:
        sys.exit(f"{file} cannot be read: {error}")
    found = [str(name).strip().lower() for name in table.columns]
    for name in columns:
        if found.count(name.lower()) != 1:
            sys.exit(
                f"{file} must have one column {name!r}, and its header is {found}. See --help."
            )
    chosen = table.iloc[:, [found.index(name.lower()) for name in columns]]
    return list(chosen.astype("string").fillna("").itertuples(index=False, name=None))


def _separated(content: str) -> pd.DataFrame:
    """The header is read as a row, or pandas would take a row's surplus field for its index."""
    separator = max(",;\t", key=content.partition("\n")[0].count)
    options = {"header": None, "dtype": str, "keep_default_na": False, "engine": "python"}
    table = pd.read_csv(io.StringIO(content), sep=separator, skipinitialspace=True, **options)
    return table[1:].set_axis(table.iloc[0], axis=1)


def _json(content: str) -> pd.DataFrame:
    lines = not content.lstrip().startswith("[")
    table = pd.read_json(io.StringIO(content), lines=lines, dtype=False)
    return table.convert_dtypes()


def _some(samples: list, path: Path) -> list:
    if not samples:
        sys.exit(f"{path} holds no samples. The formats are {', '.join(PLAIN + TABLES)}.")
    return samples
