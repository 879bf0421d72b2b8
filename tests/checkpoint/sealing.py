"""Checkpoints of plain bytes, made without torch."""

import hashlib
import json


def fill(checkpoint_dir, token, steps):
    draft = checkpoint_dir.draft(token)
    draft.mkdir()
    contents = {"model.json": b"[%d]" % steps, "model.safetensors": b"weights of %d" % steps}
    for name, data in contents.items():
        (draft / name).write_bytes(data)
    return {name: "sha256:" + hashlib.sha256(data).hexdigest() for name, data in contents.items()}


def add(checkpoint_dir, steps):
    return checkpoint_dir.seal("t", steps, fill(checkpoint_dir, "t", steps), {"at": steps})


def signed(text):
    """A manifest as docs/run-folder.md describes it, from the text of a JSON object."""
    rest = text.removeprefix(b"{")
    return b'{\n  "checksum": "sha256:%s",\n%s' % (hashlib.sha256(rest).hexdigest().encode(), rest)


def rewrite(path, **fields):
    manifest = json.loads((path / "checkpoint.json").read_bytes()) | fields
    del manifest["checksum"]
    (path / "checkpoint.json").write_bytes(signed(json.dumps(manifest).encode()))
