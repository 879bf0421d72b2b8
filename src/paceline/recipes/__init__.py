"""Built-in training scripts, written against the public API alone.

Each recipe is a module with ``load_data``, ``build_model`` and ``DEFAULTS``. Run one as
``python -m paceline.recipes.digits`` or ``paceline run -n 4 -m paceline.recipes.digits``.
"""
