"""The steps from the files that lm-eval wrote to a `Run`.

1. `finding` groups the files into evaluations, one for each call of lm-eval.
2. `loading` reads an evaluation's sample logs, and refuses one that is not whole.
3. `traces` finds the evaluation's trace.
4. `rescoring` judges the responses to our tasks again.
5. `pooling` takes each evaluation through these steps, and joins those whose `settings` agree.
"""
