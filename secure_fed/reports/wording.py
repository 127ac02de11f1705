"""Describe a plan's data, method and privacy in plain words, for the pages that share them."""

from collections.abc import Iterator

from secure_fed.plan.plan import Plan
from secure_fed.plan.registry import BUILT_IN
from secure_fed.plan.results import Section, Table
from secure_fed.plan.view import nameable_columns
from secure_fed.privacy.accounting import plan_privacy
from secure_fed.reports.document import Block, Bullets
from secure_fed.study.keys.data_keys import Column, Data
from secure_fed.study.keys.encoders import E5_KEYS, E5_SHA256
from secure_fed.text import counted

_NO_DP = (
    "There is no differential privacy (DP). Nothing limits what the sums and the result can tell "
    "about one person's row."
)
_WHAT_EPSILON_IS = (
    "Differential privacy (DP) adds noise at each site, so that all that leaves it would be nearly "
    "the same with or without any one {unit}. ε (epsilon) says how nearly: the smaller, the more "
    "private. δ (delta) is the small chance allowed that this bound fails."
)


def title_of(plan: Plan) -> str:
    """Return the title of the plan's method."""
    return plan.declaration.title or plan.method


def work_of(plan: Plan) -> Iterator[str]:
    """Yield sentences that say what the parties compute together, and with whose code."""
    sites, rounds = counted(len(plan.sites), "site"), counted(plan.rounds, "round")
    yield plan.declaration.work(plan, sites, rounds)
    if plan.declaration.needs_target or plan.adapts:
        yield "The model is adapted to the target: data that the coordinator holds."
    for key, own in plan.plugins.items():
        yield f"Each site runs its installed code {own!r}, as {key}."
    yield from frozen_part_of(plan)
    if plan.method not in BUILT_IN:
        yield f"The method {plan.method} is code from outside secure-fed, and reads the rows."


def frozen_part_of(plan: Plan) -> Iterator[str]:
    """Yield sentences on the part of the network that every party has and nobody trains."""
    if pin := plan.network.frozen_sha256:
        yield f"The network's frozen part is in no sum. Its SHA-256 is {pin}."
    if encoder := plan.model.encoder:
        name = f"the text encoder {encoder.repository}" if encoder.repository else "a text encoder"
        trained = "LoRA's adapters and the head are" if plan.model.lora_rank else "the head is"
        yield (
            f"Each party has {name}, whose weights have the SHA-256 {plan.model.sha256}. "
            f"They are frozen and in no sum: only {trained} trained."
        )
        if (encoder, plan.model.sha256) != (E5_KEYS, E5_SHA256):
            yield "The study's author chose that encoder, and secure-fed has not checked it."


def description_of(plan: Plan) -> list[str]:
    """Return the method's sentences on what it computes, after one on any `where`."""
    says_it = plan.method in BUILT_IN and plan.declaration.sends_results
    cohort = plan.view.described() if plan.view and not says_it else ()
    return [*cohort, *plan.declaration.description(plan)]


def analysis_section(plan: Plan) -> list[Block]:
    """Return a section on what the method computes, such as a regression's terms, if it says."""
    lines = description_of(plan)
    title = "The model" if plan.formula else "The analyses" if plan.members else "The analysis"
    return [Section(title), Bullets(lines)] if lines else []


def columns_used(plan: Plan) -> dict[str, str]:
    """Return how the run uses each column of `data.columns` that it reads."""
    uses = dict.fromkeys(plan.data.columns, "input")
    if plan.members:
        uses = {k: v for each in plan.members for k, v in columns_used(each.plan).items()}
    if plan.formula and plan.method in BUILT_IN:  # Outside code may read any column.
        uses = {
            **plan.declaration.other_columns(plan),
            **dict.fromkeys(plan.formula.columns, "input"),
        }
    if plan.view:
        derived = plan.view.derived
        uses = plan.view.inputs | {name: use for name, use in uses.items() if name not in derived}
        uses |= {name: "outcome" for name, use in plan.view.inputs.items() if use == "outcome"}
    return {name: uses[name] for name in _declared(plan) if name in uses}


def _declared(plan: Plan) -> dict[str, Column]:
    """Return the study's columns and, if a formula has an outcome of its own, its label's too."""
    has_own = any(p.view and p.view.outcome for p in [plan, *(m.plan for m in plan.members)])
    return plan.source.columns | (nameable_columns(plan.source) if has_own else {})


def data_blocks(plan: Plan) -> list[str | Table]:
    """Describe every column that is used, or the form of each image."""
    data, blocks = plan.data, list[str | Table]()
    if data.kind == "images":
        colour = "colour" if data.channels == 3 else "grey"
        size = f"{data.image_size} × {data.image_size}"
        labels = "masks" if plan.task.has_masks else "labels"
        blocks.append(f"Images and their {labels}. Each is taken in {colour}, at {size} pixels.")
    elif data.kind == "signals":
        channels, steps = data.input_shape
        blocks.append(
            f"Windows of {counted(channels, 'channel')} and {steps:,} steps, with labels."
        )
    elif data.kind == "tensors":
        blocks.append(f"Arrays of shape {' × '.join(map(str, data.input_shape))}, with labels.")
    for key, values in (("centres", data.centres), ("scales", data.scales)):
        if values:
            blocks.append(f"The inputs' {key} are {', '.join(f'{v:.10g}' for v in values)}.")
    declared = _declared(plan)
    rows = [(name, use, _values_of(declared[name])) for name, use in columns_used(plan).items()]
    if data.text:
        rows.append((data.text, "input", f"texts, cut to {data.max_tokens} tokens"))
    if not (plan.view and plan.view.outcome):
        rows += [(name, "outcome", _outcomes_in(data, name)) for name in data.label_columns]
    for name, use in (
        (data.image, "finds each image"),
        (data.patient, "groups a patient's rows"),
        (data.id, "names a row in predictions"),
    ):
        rows += [(name, use, "stay at the site")] if name else []
    if rows:
        blocks += [Table(("Column", "Use", "Values"), rows), "No other column is used."]
    return blocks


def _values_of(column: Column) -> str:
    if column.range:
        return f"{column.range[0]:.10g} to {column.range[1]:.10g}"
    if column.dates:
        return f"{column.dates[0]} to {column.dates[1]}"
    return ", ".join(column.categories or ())


def _outcomes_in(data: Data, name: str) -> str:
    if name == data.time:
        return f"times, up to {data.time_bins[-1]:g}" if data.time_bins else "times"
    if data.label_range:
        return f"{data.label_range[0]:.10g} to {data.label_range[1]:.10g}"
    return ", ".join(data.classes)


def privacy_section(plan: Plan, site: str | None = None) -> list[Block]:
    """Return a section on ε and its unit, for one site or, by default, for every site."""
    if not plan.private:
        return [Section("Privacy"), _NO_DP, *start_of(plan)]
    columns = ["Site", f"ε for each {plan.unit}", "δ"]
    rows = [
        [name, f"{plan.epsilon_of(name):g}", f"{plan.privacy.delta:g}"]
        for name in ([site] if site else plan.sites)
    ]
    notes = ["ε covers the whole run. A site is charged all of it at the start, with no refund."]
    if plan.shares_noise:
        columns.append("ε if all other sites collude")
        rows = [[*row, f"{plan_privacy(plan, row[0]).epsilon_alone:.3g}"] for row in rows]
        notes.append(
            f"The noise is shared: the first ε holds while at most {plan.privacy.colluders} of the "
            "other sites collude with the coordinator. The second trusts nobody."
        )
    if plan.unit == "row":
        notes.append("The unit is one row. A person with k rows gets about k·ε or worse.")
    else:
        notes.append("The unit is one patient at one site, with all of their rows.")
    if len(rows) > 1 and len({tuple(row[1:]) for row in rows}) == 1:
        rows = [["each", *rows[0][1:]]]
    explained = _WHAT_EPSILON_IS.format(unit=plan.unit)
    return [Section("Privacy"), explained, Table(columns, rows), Bullets(notes), *start_of(plan)]


def start_of(plan: Plan) -> Iterator[str]:
    """Yield sentences on the model that the run starts from, if any, and on its privacy."""
    if (start := plan.model.start) is None:
        return
    study = f", from the study {start.study}" if start.study else ""
    yield f"It starts from an earlier model, whose SHA-256 is {start.sha256}{study}."
    if start.saw_target:
        yield "That model may have learnt from an earlier target, and can leak it to the sites."
    if start.privacy == "none":
        yield "That model had no DP, so it and all that follows from it can leak its rows."
    elif start.privacy == "unknown":
        yield "Nothing records what privacy that model had, so assume that it had none."
    else:
        text = f"That model had ε = {start.epsilon:g}, δ = {start.delta:g} for each {start.unit}"
        if start.shared_noise:
            alone = start.epsilon_if_all_collude
            alone_text = f"ε = {alone:g}" if alone else "a larger ε"
            text += f", under shared noise, and {alone_text} if all other sites colluded"
        both = " Rows that are in both studies pay both." if plan.private else ""
        yield f"{text}, as the coordinator states.{both}"
