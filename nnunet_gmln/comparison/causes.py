"""Finds the run that tells how much of a difference is owed to the recipe, and how much to the network."""

from collections.abc import Mapping

from nnunet_gmln.comparison.findings import Cause, Row
from nnunet_gmln.comparison.methods import Method
from nnunet_gmln.comparison.pairing import Budget


def cause_of(
    method: Method, baseline: Method, rows: Mapping[Method, Row], budgets: Mapping[Method, Budget]
) -> Cause:
    """The control has the baseline's network and the method's recipe. It may be one of the two."""
    ours, theirs = method.first, baseline.first
    if budgets[method].differences(budgets[baseline]):
        return Cause(None, "the budgets differ too")
    if ours.way_of_training is None or theirs.way_of_training is None:
        return Cause(None, "a recipe was not recorded")
    controls = [
        other
        for other in dict.fromkeys([method, baseline, *rows])
        if (other.first.architecture, other.first.way_of_training)
        == (theirs.architecture, ours.way_of_training)
        and budgets[other] == budgets[method]
        and not (other not in (method, baseline) and rows[other].is_doubtful)
        and rows[other].shared_cases(rows[method], rows[baseline])
    ]
    if not controls:
        advice = "; crossval's contender control_muon is one for our recipe" * (
            baseline.first.contender == "stock"
        )
        return Cause(None, f"no run has the baseline's network with this recipe{advice}")
    control = min(controls, key=lambda other: other.first.learning_rate != ours.learning_rate)
    if (rate := control.first.learning_rate) == ours.learning_rate:
        return Cause(rows[control])
    return Cause(
        rows[control],
        f"the network's part includes a learning rate of {ours.learning_rate:g} against {rate:g}",
    )
