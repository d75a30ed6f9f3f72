"""The list of all known code bases. Among those with the same keys, the likeliest comes first."""

from harness.sources.records.code_bases import (
    eriklindernoren,
    fixed_models,
    tianxiaomo,
    yolov3_archive,
    yolov5_family,
)

CODE_BASES = (
    *eriklindernoren.ENTRIES,
    *yolov3_archive.ENTRIES,
    *yolov5_family.ENTRIES,
    *tianxiaomo.ENTRIES,
    *fixed_models.ENTRIES,
)
