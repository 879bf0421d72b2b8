"""The keys of checkpoint format 1, for the tests that pin them.

A reader takes most of them with a default, so after a rename it would drop an old checkpoint's
state without a word. If such a test fails, put the key back. A new key may be added to the test,
once its reader can do without it.
"""


def keys_in(tree, path=""):
    """The names that lead to each leaf. The numbers of tensors, workers and items are left out."""
    items = enumerate(tree) if isinstance(tree, list) else ()
    keys = set()
    for key, value in tree.items() if isinstance(tree, dict) else items:
        inner = f"{path}/{key}".lstrip("/") if isinstance(key, str) else path
        keys |= keys_in(value, inner) or {inner}
    return keys
