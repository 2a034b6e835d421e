"""Views alone. What they show is read and computed in `runs/` and `stats.py`.

A view turns results into `sections`, which hold text, tables and charts. Any section can then go to
the `page`, to `exports` or to the `terminal_view`. A new figure goes into `figures/`.
"""
