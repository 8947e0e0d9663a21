import pytest

from dpaudit import Cause, Claim, InputError, Verdict, theory
from dpaudit.audit.core.evidence import Counts, PValue
from dpaudit.audit.core.judge import Judge, Premise


def judged(evidence, claim=Claim(epsilon=1), **more):  # noqa: B008
    judge = Judge(claim)
    judge.weigh(evidence, share=1, attack="an attack", **more)
    return judge.report("test", runs=0, untested=[])


def test_a_refutation_always_has_a_finding_with_its_rates():
    report = judged(Counts(400, 1000, 100, 1000))
    (finding,) = report.findings
    assert (report.verdict, report.exit_code) == (Verdict.VIOLATED, 1)
    assert finding.measurement.tpr_interval[0] == pytest.approx(0.369469, abs=1e-6)
    assert finding.measurement.fpr_interval[1] == pytest.approx(0.120288, abs=1e-6)
    assert report.epsilon_ceiling == pytest.approx(5.601, abs=1e-3)


@pytest.mark.parametrize(("epsilon", "code"), [(2.75, 0), (2.8, 3), (3.3, 3)])
def test_the_ceiling_must_pass_the_claim_by_a_half(epsilon, code):
    """For 100 runs a side it is ln(t / (1 - t)) = 3.28, where t = 0.025 ** (1 / 100)."""
    assert judged(Counts(50, 100, 50, 100), Claim(epsilon=epsilon)).exit_code == code


@pytest.mark.parametrize("claim", [Claim(epsilon=1), Claim(epsilon=5, delta=1e-5), Claim(gdp=2)])
def test_the_runs_that_an_inconclusive_report_asks_for_are_enough_and_not_far_more(claim):
    def audit(runs):
        judge = Judge(claim)
        judge.weigh(Counts(runs // 4, runs // 2, runs // 4, runs // 2), share=1, attack="any")
        return judge.report("test", runs=runs, untested=[])

    first = audit(24)
    needed = first.details["runs_needed"]
    assert first.verdict is Verdict.INCONCLUSIVE
    assert f"about {needed:,} runs" in " ".join(str(first).split())
    assert audit(needed).verdict is Verdict.NOT_REFUTED
    assert audit(needed // 2).verdict is Verdict.INCONCLUSIVE


def test_a_premise_that_stands_does_not_make_up_for_too_few_runs():
    judge = Judge(Claim(epsilon=1))
    judge.weigh(Counts(8, 16, 8, 16), share=0.5, attack="any")
    judge.weigh(PValue(0.5), share=0.5, attack="a premise")
    assert judge.report("test", runs=32, untested=[]).verdict is Verdict.INCONCLUSIVE


def test_a_cleared_report_states_the_smallest_fault_that_would_have_shown():
    claim, runs = Claim(epsilon=1, delta=1e-6), 10_000
    report = judged(Counts(5000, runs, 5000, runs), claim)
    fault = report.details["smallest_fault"]
    # Two normal intervals of 1.96 standard errors, at rates of 0.74 and 0.26.
    assert fault["epsilon"] == pytest.approx(1.045, abs=0.005)
    caught = round(fault["delta"] * runs)
    assert judged(Counts(caught, runs, 0, runs), claim).verdict is Verdict.VIOLATED
    assert judged(Counts(caught - 1, runs, 0, runs), claim).verdict is Verdict.NOT_REFUTED
    assert "A δ of 1e-06 is out of its reach" in " ".join(str(report).split())


@pytest.mark.parametrize(("caught", "code"), [(500, 3), (1000, 1)])
def test_what_the_audit_cannot_know_is_never_cleared_and_is_shown(caught, code):
    judge = Judge(Claim(epsilon=1))
    judge.weigh(Counts(caught, 1000, 1000 - caught, 1000), share=1, attack="any")
    judge.cannot_clear("One output was not read.")
    report = judge.report("test", runs=2000, untested=[])
    assert report.exit_code == code
    assert "One output was not read." in str(report)


def test_a_refuted_premise_gives_no_bound_on_epsilon():
    step = Premise(theory.gdp(0.5), "one step")
    for report in (judged(Counts(700, 1000, 300, 1000), premise=step), judged(PValue(0.01))):
        assert report.findings[0].basis == "premise"
        assert report.epsilon_lower is None


def test_the_budget_cannot_be_overspent():
    judge = Judge(Claim(epsilon=1))
    judge.weigh(PValue(0.5), share=0.7, attack="first")
    with pytest.raises(ValueError, match="is left"):
        judge.weigh(PValue(0.5), share=0.4, attack="second")


def test_there_is_no_finding_without_a_refutation():
    judge = Judge(Claim(epsilon=1))
    ruling = judge.weigh(PValue(0.04), share=0.5, attack="a test")
    with pytest.raises(ValueError, match="refuted"):
        judge.accuse(ruling, Cause.NOISE, "message", "remedy")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"epsilon": -1},
        {"epsilon": float("nan")},
        {"epsilon": "1"},
        {"epsilon": 1, "delta": 1},
        {"epsilon": 1, "gdp": 1},
        {"epsilon": 1, "neighbours": "swap"},
        {"rdp": (1, 2)},
        {"dpsgd": (1, 2, 10)},
        {"dpsgd": (1, 0.1, 10), "neighbours": "replace"},
    ],
)
def test_a_claim_that_makes_no_sense_is_refused(fields):
    with pytest.raises(InputError):
        Claim(**fields)
