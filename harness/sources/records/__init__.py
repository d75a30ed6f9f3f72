"""Evidence from what a checkpoint records, and from the habits of its code base."""
