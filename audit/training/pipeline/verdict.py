"""Holds what the run spends against the claim, and says why it spends too much."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from dpaudit.audit.core.evidence import Bound, Rates
from dpaudit.audit.core.judge import Premise, Ruling
from dpaudit.audit.core.report import Cause
from dpaudit.audit.training.checks.diagnosis import COLUMN_LOSS, COLUMN_LOSS_REMEDY
from dpaudit.audit.training.checks.findings import Findings
from dpaudit.audit.training.checks.resuming import RESUMED
from dpaudit.audit.training.checks.sampling import POISSON_REMEDY
from dpaudit.audit.training.pipeline import locating
from dpaudit.audit.training.pipeline.contributions import Contributions
from dpaudit.audit.training.pipeline.measuring import is_released
from dpaudit.audit.training.pipeline.noise import NoisyRun
from dpaudit.audit.training.pipeline.participation import Participation
from dpaudit.audit.training.pipeline.ranks import shared_fault
from dpaudit.audit.training.pipeline.recording.log import Rows, SiteKind
from dpaudit.audit.training.pipeline.spending import Cost, Covariance, Phases
from dpaudit.audit.training.pipeline.steps import kind_of
from dpaudit.audit.training.pipeline.unreleased import end_of_fit
from dpaudit.audit.training.probe.outcome import TOLERANCE
from dpaudit.audit.training.watch.hooks import Line
from dpaudit.theory import approximate_dp

_FPRS = np.geomspace(1e-30, 0.5, 600)
# Where canaries did not level off, a move of so many deviations is put down to clipping.
_UNCLIPPED = 3
# So many canaries would have levelled off under a clip norm.
_FEW = 10
# The last steps of a single fit may have no gradient left to move.
_FIRST_FIT = 0.75


@dataclass(frozen=True, eq=False)
class Spent:
    """The measurements of one run, for the unit that loses most."""

    run: NoisyRun
    contributions: Contributions
    covariance: Covariance
    units: list[Participation]
    delta: float
    earlier: Phases
    """Steps before this run, as a restored accountant has them."""
    spare: float = math.inf
    """The move in units of other noise that lies in a row with this."""

    @property
    def _is_correlated(self) -> bool:
        return self.covariance.precision is not None

    @cached_property
    def mus(self) -> Rows:
        mus = self.contributions.for_each_step(self.run.steps, correlated=self._is_correlated)
        return np.asarray(mus / np.hypot(1, mus / self.spare))

    @property
    def reached(self) -> Rows:
        return self.contributions.reached(self.mus, correlated=self._is_correlated)

    @cached_property
    def worst(self) -> Participation:
        return max(self.units, key=lambda one: self.steps_cost(one.least).epsilon(self.delta))

    def steps_cost(self, rates: Rows, mus: Rows | None = None) -> Cost:
        """A fresh sample of fixed size amplifies as Poisson's does, at twice the move."""
        mus, steps = self.mus if mus is None else mus, self.run.steps
        costs = [Cost.of_steps(mus, rates, self.covariance.precision)]
        if steps.sample_rates is not None and self.covariance.precision is None:
            costs.append(Cost.of_steps(2 * mus, steps.sample_rates, None))
        cost = min(costs, key=lambda one: one.epsilon(self.delta)) if costs[1:] else costs[0]
        return replace(cost, phases=cost.phases + self.earlier)

    def with_statistics(self, cost: Cost, end: int, sites: frozenset[int] | None = None) -> Cost:
        """`end` is 0 for their least moves, and 1 for their most."""
        recording, moves = self.run.base.recording, {SiteKind.GAUSSIAN: [], SiteKind.LAPLACE: []}  # type: ignore[var-annotated]
        for index, ends in self.contributions.statistics.items():
            if sites is None or int(recording.sums["site"][index]) in sites:
                move, drawn = ends[end], recording.draws["site"][recording.sums["last"][index]]
                if end and recording.ending.sites[int(drawn)].within_bounds:
                    # The chance to be kept differs too, and most at an end of the range.
                    move += math.log(2 - math.exp(-move))
                moves[kind_of(recording, index)].append(move)
        return cost.plus(moves[SiteKind.GAUSSIAN], moves[SiteKind.LAPLACE])

    @cached_property
    def likely(self) -> Cost:
        costs = [self.with_statistics(self.steps_cost(one.likely), 1) for one in self.units]
        return max(costs, key=lambda cost: (not cost.complete, cost.epsilon(self.delta)))

    def hangs_on_clip_norms(self, epsilon: float) -> bool:
        """Whether the claim holds for the moves that were seen, and not for one norm throughout."""

        def holds(mus: Rows) -> bool:
            cost = self.with_statistics(self.steps_cost(self.worst.least, mus), 0)
            return cost.epsilon(self.delta) <= TOLERANCE * epsilon

        return not holds(self.contributions.with_one_norm(self.mus)) and holds(self.reached)

    def exceeds_with(self, factor: float, epsilon: float) -> bool:
        """Whether it would spend too much for certain, even with so many times the moves."""
        cost = self.steps_cost(self.worst.least).scaled(factor)
        sampled = any(toss.chance < 1 for toss in self.run.base.recording.ending.tosses)
        return not sampled and cost.epsilon(self.delta) > TOLERANCE * epsilon

    def needs_coins(self, epsilon: float) -> bool:
        """Whether the claim would fail if it were known which batches a record is in."""
        rates = self.worst.least
        if not ((rates > 0) & (rates < 1)).any():
            return False
        undone = 1 if (precision := self.covariance.precision) is None else precision.diagonal()
        total = math.sqrt(float(rates @ (undone * self.mus**2)))
        return Cost([]).plus([total]).epsilon(self.delta) > TOLERANCE * epsilon

    def shown(self, figure: float) -> float:
        """Where no clip norm was reached, a figure would tell the size of a record's gradient."""
        if self.contributions.levelled or not 0 < figure < math.inf or not len(self.mus):
            return float(f"{figure:.3g}")
        return float(2.0 ** math.floor(math.log2(figure)))


def weigh_spending(spent: Spent, epsilon: float, findings: Findings, *, declared: bool) -> bool:
    """Returns whether it may spend too much. With `declared`, the accounted noise must be there."""
    run, allowed, delta = spent.run, TOLERANCE * epsilon, spent.delta
    if spent.likely.complete and spent.likely.epsilon(delta) <= allowed:
        findings.weigh(Bound(spent.likely.epsilon(delta), allowed), 0, "the sum of all moves")
        return declared and _weigh_declared(spent, findings)
    found = spent.contributions
    if found.repeats and spent.hangs_on_clip_norms(epsilon):
        findings.doubts.append(
            "The run spends more than the claim if all steps have one clip norm, but in some of "
            "them no record that was tried reached it. Scale each step's noise to its clip norm."
        )
        return True
    steps = least = spent.steps_cost(spent.worst.least, spent.reached if found.repeats else None)
    if steps.epsilon(delta) <= allowed and not found.amplified_statistics:
        released = frozenset(site for site in run.steps.statistic_sites if is_released(run, site))
        least = spent.with_statistics(steps, 0, released)
    cause, why, remedy, line = _diagnosis(spent, epsilon, steps.epsilon(delta) <= allowed)
    if least.epsilon(delta) <= allowed or (cause is Cause.SAMPLING and _may_have_coins(run)):
        findings.doubts.append(
            "The run may spend more than the claim, but the audit could not show it: it did not "
            "see how batches are drawn, how many steps a record enters, or how much of the noise "
            "works together. Sample with a comparison such as rand(n) < q, and add one noise to "
            "each sum."
        )
        return True
    figure = spent.shown(least.epsilon(delta))
    total = f"ε = {figure:.3g} or more" if figure > epsilon else "a larger ε"
    message = f"The run spends {total}, against the claimed {epsilon:.3g}. {why}"
    witness = {
        "summary": "Replays with the same noisy sums, in which one record is left out of a step.",
        "steps": len(run.steps),
        "supported_epsilon": figure,
    }
    findings.accuse(_ruling(spent, least, epsilon, findings), cause, message, remedy, witness, line)
    return True


def _ruling(spent: Spent, cost: Cost, epsilon: float, findings: Findings) -> Ruling:
    """With the rates of the best attack on all noisy sums, where those may be published."""
    curve, claim = cost.curve(), approximate_dp(epsilon, spent.delta)
    if spent.contributions.levelled:
        gains = curve.tpr(_FPRS) - math.exp(min(TOLERANCE * epsilon, 60)) * _FPRS
        fpr = float(_FPRS[np.argmax(gains)])
        rates = Rates(curve.tpr(fpr), fpr, float(_FPRS[0]))
        attack = "the likelihood ratio of all noisy sums"
        if (ruling := findings.weigh(rates, 0, attack, Premise(claim, "the claim"))).refuted:
            return ruling
    return findings.weigh(Bound(curve.epsilon(spent.delta), TOLERANCE * epsilon), 0, "the moves")


def _may_have_coins(run: NoisyRun) -> bool:
    """Whether batches may be Poisson samples that were drawn in a way that the audit missed."""
    recording = run.base.recording
    others = recording.sites(SiteKind.UNIFORM, SiteKind.OTHER) & run.unexplained_sites
    calls = sum(int((recording.draws["site"] == np.uint64(site)).sum()) for site in others)
    is_shuffled = bool(recording.sites(SiteKind.ORDER, SiteKind.INDICES))
    return not run.steps.coin_sites and calls > is_shuffled * len(run.steps) / 2


def _declared_mus(spent: Spent) -> Rows | None:
    accounts = spent.run.base.recording.ending.accounts
    history = [phase for account in accounts for phase in account.history]
    if not history or not len(spent.mus):
        return None
    with np.errstate(divide="ignore"):
        mus = 1 / np.repeat([sigma for sigma, _, _ in history], [count for _, _, count in history])
    return mus if len(mus) == len(spent.mus) else np.full(len(spent.mus), mus.max())


def _weigh_declared(spent: Spent, findings: Findings) -> bool:
    if (declared := _declared_mus(spent)) is None or spent.contributions.spread:
        return False
    measured = np.fmin(spent.contributions.measured, spent.mus) * (spent.contributions.measured > 0)
    step = int(np.argmax(measured / declared))
    ruling = findings.weigh(Bound(measured[step], TOLERANCE * declared[step]), 0, "one step")
    if ruling.refuted:
        cause, why, remedy, line = _of_a_step(
            spent, lambda mus: mus[step] <= TOLERANCE * declared[step]
        )
        message = f"{why} The accountant has a noise multiplier of {1 / declared[step]:.3g}."
        witness = {
            "summary": "A replay in which one record is left out of a step.",
            "step": step + 1,
        }
        findings.accuse(ruling, cause, message, remedy, witness, line)
    return ruling.refuted


Explanation = tuple[Cause, str, str, Line | None]


def _diagnosis(spent: Spent, epsilon: float, steps_hold: bool) -> Explanation:
    """The first fault without which the claim would hold."""
    run, unit, recording = spent.run, spent.worst, spent.run.base.recording
    steps, count = run.steps, len(run.steps)
    if steps_hold:
        sizes = {index: ends[0] for index, ends in spent.contributions.statistics.items()}
        line = (
            recording.line(recording.sums["site"][max(sizes, key=sizes.__getitem__)])
            if sizes
            else None
        )
        why = "Noisy statistics outside the training steps take it there."
        return (
            Cause.COMPOSITION,
            why,
            "Count every noisy statistic in the claim, or add more noise.",
            line,
        )

    def holds(rates: Rows, mus: Rows | None = None) -> bool:
        return spent.steps_cost(rates, mus).epsilon(spent.delta) <= TOLERANCE * epsilon

    allowed = partial(holds, unit.least)
    sampler = next(map(recording.line, steps.batch_sites + steps.sample_sites), None)
    fault = shared_fault(run, unit.copies, levelled=spent.contributions.levelled)
    if fault and (fault[0] is Cause.SAMPLING or _is_clipped(spent)):
        return *fault, sampler
    if unit.copies > 1:
        who = _who(run)
        why = f"Some {who} is sampled as {unit.copies} or more separate rows."
        remedy = f"Give each {who} one coin and one clipped gradient, or account for all its rows."
        rows = max(toss.size for toss in steps.batches if toss)
        return Cause.SAMPLING, why, remedy, locating.line_of_copies(run, rows) or sampler
    declared = _declared_mus(spent)
    if not _is_clipped(spent) or (
        declared is not None and (spent.mus > TOLERANCE * declared).any()
    ):
        return _of_a_step(spent, allowed)
    line = recording.line(steps.firsts["site"][-1])
    if spent.covariance.precision is not None:
        why = "The steps' noise is correlated, and too little is left once that is undone."
        return Cause.NOISE, why, "Scale the noise to the sensitivity of its whole matrix.", line
    certain = unit.least == 1
    sampled = np.full(count, unit.least[~certain].max(initial=0) or certain.mean())
    sampled = sampled if steps.sample_rates is None else steps.sample_rates
    if certain.any() and not certain.all() and holds(sampled):
        why = "Its batches are not Poisson samples, which the claim needs."
        orders = [recording.line(site) for site in recording.sites(SiteKind.ORDER)]
        return Cause.SAMPLING, why, POISSON_REMEDY, sampler or next(iter(orders), line)
    accounts = recording.ending.accounts
    recorded = max((sum(n for _, _, n in one.history) for one in accounts), default=count)
    if len(accounts) > 1 or len(set(steps.firsts["site"].tolist())) > 1 or _restarts(run):
        why = f"It trains more than once, in {count:,} steps in all, and every fit counts."
        return (
            Cause.COMPOSITION,
            why,
            "Claim the ε of all fits together, or tune on public data.",
            locating.line_of_fits(run),
        )
    if spent.earlier:
        return Cause.ACCOUNTING, *RESUMED, accounts[-1].line or line
    if accounts:
        why = f"Its {count:,} steps have their noise, and the accountant holds {recorded:,} steps."
        remedy = "Record every step at its true rate, and read ε after the last one."
        return Cause.ACCOUNTING, why, remedy, accounts[-1].line or line
    return _of_a_step(spent, allowed)


def _restarts(run: NoisyRun) -> bool:
    """Whether weights are drawn afresh between two steps, or many steps owe the first nothing."""
    recording, sums = run.base.recording, run.steps.sums
    between = recording.draws[
        (recording.draws["sums"] > sums[0]) & (recording.draws["sums"] <= sums[-1])
    ]
    sites = set(between["site"].tolist()) - run.side_sites
    if any(recording.ending.sites[site].initial for site in sites):
        return True
    return run.is_short and 1 < end_of_fit(run, 0) <= _FIRST_FIT * len(run.steps)


def _is_clipped(spent: Spent) -> bool:
    contributions = spent.contributions
    return contributions.levelled or (
        len(contributions.tried) < _FEW and spent.mus.max() < _UNCLIPPED
    )


def _of_a_step(spent: Spent, allowed: Callable[[Rows], bool]) -> Explanation:
    """`allowed` says whether the claim would hold with other moves."""
    steps, step = spent.run.steps, int(np.argmax(spent.mus))
    line = steps.recording.line(steps.firsts["site"][step])
    sigma = 1 / spent.shown(spent.mus[step])
    if column := steps.recording.ending.column_loss:
        return Cause.CLIPPING, COLUMN_LOSS, COLUMN_LOSS_REMEDY, column
    who, share = _who(spent.run), spent.contributions.layer_share
    if share < 1 / TOLERANCE and allowed(share * spent.mus):
        why = (
            f"Each tensor or layer is clipped on its own, so one {who} moves a whole step further "
            "than the norm that the noise is scaled to."
        )
        remedy = (
            "Clip the whole gradient to one norm, or scale the noise to the root of the sum of the "
            "layers' squared norms."
        )
        return Cause.CLIPPING, why, remedy, locating.line_of_clipping(spent.run) or line
    if not _is_clipped(spent):
        why = (
            f"No one clip norm bounds what a {who} does to a step. The move grows with the values, "
            "or depends on the rest of its batch."
        )
        remedy = (
            f"Clip each {who}'s whole gradient to one norm before the sum, and let nothing in a "
            f"batch, such as its mean or its size, enter another {who}'s gradient."
        )
        return Cause.CLIPPING, why, remedy, locating.line_of_clipping(spent.run) or line
    rate = float(spent.worst.least.max())
    rounded = "" if spent.contributions.levelled else "at most "
    why = (
        f"The noise is {rounded}{sigma:.3g} times the furthest that one {who} moves a step, in "
        f"{np.count_nonzero(spent.worst.least):,} steps at a rate of {rate:.3g}."
    )
    whole = "all of a person's rows together" if who == "person" else "a record's whole gradient"
    remedy = (
        f"Scale the noise to the clip norm of {whole}, and add it to the sum and not the mean. "
        "`dpaudit calibrate` says how much the claim needs."
    )
    return Cause.NOISE, why, remedy, line


def _who(run: NoisyRun) -> str:
    return "person" if run.changes and run.changes.records.unit else "record"
