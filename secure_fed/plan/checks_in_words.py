"""Say what the sites check of all that the coordinator sends, and what they cannot check."""

from secure_fed.plan.plan import Plan


def what_is_checked(plan: Plan) -> list[str]:
    """Return a sentence for each check that the plan's sites make."""
    if not plan.checks_totals:
        return []
    lines = ["Each site checks that every total is the sum of all the uploads in it."]
    if any(step.has_tests for step in plan.steps):
        lines.append("Each site checks that a cell which is said to be large enough is so.")
    if plan.is_replayed:
        first = "" if plan.model.start or "model" not in plan.agreed else "the first model, "
        lines.append(
            f"Each site works out {first}every update, the next step and the final result from the "
            "plan and those totals, and refuses any other. It allows the coordinator's numbers to "
            f"differ by {plan.tolerance:g} of their size, for rounding, but computes with its own."
        )
    return lines


def what_is_not_checked(plan: Plan) -> list[str]:
    """Return a sentence for each thing that the plan's sites have to take on trust."""
    if not plan.checks_totals:
        return ["The release that ran this study checked no total and no broadcast."]
    lines = []
    if not plan.is_replayed:
        lines.append(
            f"The method {plan.method} does not declare its update, so the sites take every "
            "broadcast, and the final model, on trust."
        )
    elif plan.model.start:
        lines.append("The start model is unchecked, since only the coordinator has its file.")
    if plan.is_replayed and plan.has_target_steps:
        lines.append(
            "The coordinator trains the model on the target, which no site can repeat. Each site "
            "records the size of that step, and refuses one that moves the model by more than "
            f"{plan.aggregation.max_target_step:g} of its norm. Only DP guards against a "
            "crafted step."
        )
    told = [
        f.meaning or f.name for f in plan.fields.values() if f.from_target and f.part != "model"
    ]
    if plan.is_replayed and told:
        lines.append(f"A site checks only the form and the range of these: {'; '.join(told)}.")
    if plan.adapts:
        lines.append(
            "The coordinator adapts its own copy of the model after the sites have signed."
        )
    return [*lines, "One site that colludes with the coordinator can steer any total."]
