"""`inspection.json`, from which all of an inspection's views are drawn, and its units of work.

Heads are written as `layer:head`. Figures and tables are numbered as in the paper.
"""

from typing import ClassVar, Generic, TypeVar

from pydantic import ConfigDict

from lm_eval_tcr.storage.formats import Stored, Versioned
from lm_eval_tcr.storage.measurements import HeadRoles, Measured

T = TypeVar("T")
# One number for each head, layer by layer.
HeadGrid = list[list[float]]


class BySiteKind(Stored, Generic[T]):
    errors: T
    correct: T


class Sampling(Stored):
    model_config = ConfigDict(extra="allow")

    repetition_penalty: float


class InspectionSettings(Stored):
    """Those that the views need. The others of the work folder's record stand beside them."""

    model_config = ConfigDict(extra="allow")

    sampling: Sampling
    final_norm: bool | None  # None counts as false.


class InspectionPlan(Stored):
    hops: list[int]
    type: int
    # By type, among the training solutions that were read.
    first_errors: dict[str, int]
    screened_share: float
    first_layers: int
    # At each of `hops`.
    fresh_problems: list[int]
    minutes: float


class AfterRepair(Stored):
    """Figure 6d: the heads that the repaired predictions rest on."""

    sites: int
    correct: list[str]
    effects: dict[str, float]


class WritingMeasures(Stored):
    """How much each head writes a site's token. `random_tokens` is the control of `eq4`."""

    eq4: HeadGrid
    unnormalised: HeadGrid
    lens_probability: HeadGrid
    lens_logit: HeadGrid
    random_tokens: HeadGrid


class AnswerWriting(Stored):
    """The means over a set of sites, and the top heads by Eq. 4."""

    sites: int
    top: list[str]
    maps: WritingMeasures


class TokenStanding(Stored, Generic[T]):
    """Where the logit lens puts the right and the predicted token. Ranks start at 1."""

    right_rank: T
    right_probability: T
    predicted_rank: T
    predicted_probability: T


# Keeps a rank a whole number.
Figure = int | float


class LensSite(Stored):
    """A unit of work holds one of these for each site of a trajectory."""

    wrong: bool
    measures: WritingMeasures
    by_layer: TokenStanding[list[Figure]]


class TopToken(Stored):
    text: str
    logit: float
    right: bool
    predicted: bool


class HeadTokens(TokenStanding[Figure]):
    top: list[TopToken]


class DecodedHead(Stored):
    """Figure 5: what `head` writes after `text`, before and after the knockout."""

    head: str
    text: str
    before: HeadTokens
    after: HeadTokens


class FreshSite(Stored):
    """Before and after the knockout. `right_vote` says if the likeliest token is right after it."""

    type: int
    wrong: bool
    entropy: float
    entropy_after: float
    right_before: float
    right_after: float
    right_vote: bool


class FreshSolution(Stored):
    """A unit of work holds one of these for each gold solution, with every token's entropy."""

    entropy: list[float]
    sites: list[FreshSite]


class Mean(Measured):
    """Over `n` tokens or sites of so many problems."""

    n: int
    problems: int


class Entropies(Stored):
    """Table 5. A repaired token's entropy is that of the knocked-out model."""

    correct: Mean | None
    wrong: Mean | None
    repaired: Mean | None


class DetectorRow(Stored):
    tau: float
    precision: Mean | None
    recall: Mean | None
    fires: Mean


class KnockoutEffect(Stored):
    """Figure 7: the right token's probability at each fresh site, and how often it wins after."""

    before: list[float]
    after: list[float]
    mean_before: Mean | None
    mean_after: Mean | None
    right_after: Mean | None


class FocusedAttention(Stored):
    """`gains` are what focus adds to each head's attention on the item that a step uses.

    `before` and `after` are [steps][items] for `head`, as means over the gold solutions.
    """

    bundle: str
    task: str
    problems: int
    gains: HeadGrid
    top: list[str]
    head: str
    before: list[list[float]]
    after: list[list[float]]


class InspectionFile(Versioned):
    NAME: ClassVar[str] = "inspection.json"

    model: str
    layers: int
    heads: int
    family: str
    type_name: str
    settings: InspectionSettings
    plan: InspectionPlan
    # How many problems the scanned sites are in.
    problems: BySiteKind[int]
    # None if no head repairs an error, and then so are `after_repair`, `decoded` and `fresh_sites`.
    knocked_out: str | None
    roles: HeadRoles
    after_repair: AfterRepair | None
    answer_writing: BySiteKind[AnswerWriting | None]
    # Figure 4c: one list for each error site, from the embedding to the last layer.
    by_layer: TokenStanding[list[list[Figure]]]
    decoded: DecodedHead | None
    entropy: Entropies
    detector: list[DetectorRow]
    fresh_sites: BySiteKind[KnockoutEffect] | None
    # Left out unless the model's bundle has focus, and that can act in this family.
    focus: FocusedAttention | None = None
