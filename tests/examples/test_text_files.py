import gzip

import pytest

from examples.text_files import read_labelled, read_texts

PAIRS = [('a "fine", day', "1"), ("été", "0")]
LINES = '{"text": "a \\"fine\\", day", "label": 1}\n\n{"text": "été", "label": 0}\n'
TABLES = {
    "a.csv": '\ufefflabel,text\r\n1,"a ""fine"", day"\r\n0,été\r\n1,\r\n',
    "a.TSV": 'text\tlabel\na "fine", day\t1\nété\t0\n',
    "semicolons.csv": 'Text ;Label\n"a ""fine"", day";1\nété;0\n;\n',
    "tabs.csv": 'TEXT\tLABEL\n"a ""fine"", day"\t1\nété\t0 \n',
    "spaces.csv": '\nlabel, text\n1, "a ""fine"", day"\n\n0, été\n',
    "a.jsonl": LINES + '{"text": null, "label": 0}',
    "a.json": "[" + LINES.replace("\n\n", ",\n") + "]",
    "lines.json": LINES,
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", TABLES)
def test_tables(tmp_path, name, zipped):
    data, path = TABLES[name].encode(), tmp_path / (name + ".gz" * zipped)
    path.write_bytes(gzip.compress(data) if zipped else data)
    assert read_labelled(path, "text", "label") == PAIRS
    assert read_texts(tmp_path, "text") == [text for text, _ in PAIRS]


def test_folders_of_plain_text(tmp_path):
    files = {"b/2.txt": "one\r\nline\r\n \r\ntwo", "a/x/1.md": "three", "README.txt": "four"}
    for name, text in (files | {".git/a.txt": "no", "a/picture.png": "no"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    assert read_texts(tmp_path, "text") == ["four", "three", "one\nline", "two"]
    assert read_labelled(tmp_path, "", "") == [("three", "a"), ("one\nline\n \ntwo", "b")]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"review,label\nx,1", r"'text', and its header is \['review', 'label'\]"),
        ("a.csv", b"text,label\nx, and y,1", "Expected 2 fields in line 2, saw 3"),
        ("a.csv", b"text,label\n", "no samples"),
        ("a.csv", b"text,label\n\xff,1", "cannot be read"),
        ("a.csv", None, "No such file"),
        ("a.jsonl", b"{", "cannot be read"),
        ("a.txt", b"words", "has no labels"),
    ],
)
def test_bad_input_is_named(tmp_path, name, data, message):
    if data:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        read_labelled(tmp_path / name, "text", "label")
