"""`tcr reproduce`: the paper's experiments on one model. Start reading at `pipeline.py`.

A cell is the lm-eval run of one method on one task with one seed. `grid.py` says which cells there
are, `methods.py` what each method is, and `cell_runner.py` runs them. `runs/reproduction.py`
computes the figures from the finished cells, and `reporting/reproduction_view.py` shows them.
"""
