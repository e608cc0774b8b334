"""An example of each target, in a module of its name, which `tests/unit/test_targets.py` finds by itself.

`records(size, seed)` returns a table with an `id` and every product bought. `config(folder)` returns a config for that
table under which some purchases are worth making and some are not, and may write files into the folder.
"""
