"""Every figure is a function that returns a matplotlib `Figure`, made with `style.panels`.

To add one to `tcr report`, write it in `of_runs.py` and give it a line in `FIGURES` there. To add
one to `tcr inspect`, write it in `of_inspections.py` and give it a `chart(...)` line in
`inspection_view.py`; `tcr reproduce` has `of_reproductions.py` and `reproduction_view.py`. It is
then on the page, and in the export as PNG and PDF.
"""
