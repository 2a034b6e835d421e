"""A detector that fires inside a slot when the best two tokens are close."""


class MarginTrigger:
    stateless = True

    def __init__(self, margin=1.0):
        self.margin = margin

    def fires(self, step):
        if step.slot is None:
            return False
        best, second = step.logits.topk(2).values.tolist()
        return best - second < self.margin
