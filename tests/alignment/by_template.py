"""For the tests of the template's reader. Those of the other one are in `claims/`."""

from functools import partial

from lm_eval_tcr import alignment

align = partial(alignment.align, reader="template")
