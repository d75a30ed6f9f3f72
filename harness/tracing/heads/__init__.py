"""Stage 3: find a detector's heads, and gather all that the model shows of how it makes boxes."""
