"""Evidence from what a checkpoint records, and from the habits of its code base.

A habit is what a code base does whatever the cfg says. `code_bases/` lists them, and the `*_habits`
modules compare them with the cfg. The `pickled*` modules read a pickled model's structure, and the
`recorded_*` ones read stored values. `examine.py` runs them all.
"""
