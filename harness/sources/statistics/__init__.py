"""Hold a source against what its batch norms' statistics and its heads' outputs show.

`harness.checkpoint` takes the measurements. The modules here decide what each means for a `Source`:
a repair, a difference, a question for the user, or a claim.
"""
