"""Views of runs and head maps: in a terminal, as figures and tables, and as a page."""
