"""A study that `init` drafted can be proposed as it is, and its proposal holds nothing local."""

import datetime

import pytest

from secure_fed.consortium.members import Consortium
from secure_fed.consortium.studies import compile_proposal, propose
from secure_fed.errors import InputError
from secure_fed.protocols.identity import Identity

DATES = {"dates": [datetime.date(2000, 1, 1), datetime.date(2020, 1, 1)]}


@pytest.mark.parametrize("fixture", ["table_study", "image_study"])
def test_a_draft_compiles_to_the_same_plan_at_a_site(request, tmp_path, fixture):
    study = request.getfixturevalue(fixture).replace({"privacy.epsilon": 3, "rounds": 2})
    pins = {name: Identity.generate(name, 1).card.pin for name in study.compiled.settings.pins}
    consortium = Consortium("c", pins.pop("coordinator"), pins, {})
    with pytest.raises(InputError, match="--dataset"):
        propose(study, consortium, None, again=False)
    with pytest.raises(InputError, match=r"set target\.data"):
        propose(study, consortium, "ours", again=False)
    keys = {"target.data": "clinic", "evaluation.path": "scored.csv", "evaluation.data": "scored"}
    study = study.replace(keys | ({"data.columns.seen": DATES} if "table" in fixture else {}))
    proposed = propose(study, consortium, "ours", again=False)
    assert (str(tmp_path) in proposed.text, "path" in proposed.text) == (False, False)
    theirs, ours = compile_proposal(proposed, consortium, ()).compiled.plan, study.compiled.plan
    assert (theirs.steps, theirs.evaluation.holdout) == (ours.steps, ours.evaluation.holdout)
