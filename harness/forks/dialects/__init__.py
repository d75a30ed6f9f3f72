"""Each fork's cfg parser, wherever it can differ from ours."""
