"""A reader for each kind of saved input."""
