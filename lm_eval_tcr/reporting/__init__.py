"""Reading files of responses, scoring them and showing the result. Needs no model."""
