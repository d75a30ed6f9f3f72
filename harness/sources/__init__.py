"""PyTorch's side of a conversion, read into a `Source` with the evidence for each fact.

There are three ways in: `read.py` for a module or a checkpoint with a cfg, `drafted.py` for a
module without one, and `weights.py` for a .weights file. The evidence comes from `statistics/` and
`records/`.
"""
