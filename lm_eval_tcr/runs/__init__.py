"""The one reader of what models wrote, and the figures that come of it. It needs no torch.

From a path to a comparison:

1. `reading` takes the path. It hands a folder of lm-eval's to `logs/`, and reads a user's file of
   rows, or another tool's log, itself. `columns` finds our fields in those.
2. `judging` gives each response a `Verdict`: its answer and its first error.
3. `run` holds the result: a `Run` has a `TaskRun` for each task, which has `Sample`s.
4. `estimates` gives one run's figures, and `comparison` pairs two runs by problem.
5. `lengths` tells what became of the chains at each hop count, and `horizons` where half are right.

`head_maps` reads the folders of `tcr inspect` and `tcr fit`, and `reproduction` that of
`tcr reproduce`.
"""
