"""Each fork's cfg parser, as far as it can part from ours."""
