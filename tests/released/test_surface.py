import copy
import json

import pytest

from tests.released import surface
from tests.released.public import RELEASES


@pytest.fixture(scope="module")
def current():
    return surface.describe()


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_what_was_public_is_kept(release, current):
    released = json.loads((release / "surface.json").read_bytes())
    assert surface.breaks(released, current) == []


@pytest.mark.parametrize(
    ("later", "is_break"),
    [
        (lambda a, b=1, new=0, *, c=2, other=0: None, False),
        (lambda a=0, b=1, c=2: None, False),
        (lambda a, b=1: None, True),
        (lambda a, renamed=1, *, c=2: None, True),
        (lambda a, new=0, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b=1, *, c=2, new: None, True),
    ],
)
def test_a_signature_may_only_grow(later, is_break):
    released = surface.describe_object(lambda a, b=1, *, c=2: None)
    assert bool(surface.breaks(released, surface.describe_object(later))) == is_break


def test_a_lost_flag_and_a_changed_problem_are_breaks_unless_the_version_rose(current):
    later = copy.deepcopy(current)
    del later["commands"]["fit"]["signature"]["--budget"]
    later["families"]["objc"]["first"]["test"]["answer"] = "other"
    later["families"]["mdm"] |= {"version": "other", "prompt": "other"}
    later["tasks"]["names"].append("new_5")
    flag, problem = surface.breaks(current, later)
    assert flag == "/commands/fit/signature/--budget is gone"
    assert problem.startswith("/families/objc/first/test/answer")
