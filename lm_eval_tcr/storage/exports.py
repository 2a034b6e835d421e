"""`export.json`, which says what the adapters in a folder of `tcr export` must do to a model."""

from lm_eval_tcr.storage.formats import Stored, Versioned

EXPORT_FILE = "export.json"


class Reference(Stored):
    """The log-probabilities of `tokens` after `prompt`, without an adapter and with it."""

    prompt: list[int]
    tokens: list[int]
    intact: list[float]
    adapted: list[float]


class ScalesGap(Stored):
    """Counts of teacher-forced tokens. At `changed` ones, the scales of `combine=rescale` change
    the likeliest token. At `different` ones, the same scales everywhere choose another than they.
    """

    solutions: int
    tokens: int
    changed: int
    different: int


class ExportFile(Versioned):
    weights_sha256: str
    references: dict[str, Reference]  # by the name of a knockout's adapter
    scales_gap: ScalesGap | None = None
