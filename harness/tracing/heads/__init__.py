"""Stage 3: find a detector's heads, and gather all that the model shows of how it makes boxes.

`grids` and `branches` find the raw heads. If the model decodes them itself, `boxes` measures how.
If not, `attributes`, `anchor_attributes` and `loaded` read what it states. `evidence` collects all
this and compares a cfg with it, and `layers` builds what darknet needs before a [yolo] section.
"""
