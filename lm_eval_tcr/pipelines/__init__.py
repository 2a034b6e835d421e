"""The commands that work for a long time, in stages that resume. Each has a folder here.

A pipeline declares its options on `settings.PromptOptions`, sizes its work with `costs`, and runs
it through a `stage_runner.StageRunner`. What it stores has a model in `storage`.
"""
