"""Reading and writing files. Needs no torch."""
