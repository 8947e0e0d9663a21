import pytest

from dpaudit import Cause, Claim, InputError, Verdict, theory
from dpaudit.audit.evidence import Counts, PValue
from dpaudit.audit.judge import Judge, Premise


def judged(evidence, claim=Claim(epsilon=1), *, complete=True, **more):  # noqa: B008
    judge = Judge(claim)
    judge.weigh(evidence, share=1, attack="an attack", **more)
    return judge.report("test", runs=0, untested=[], complete=complete)


def test_a_refutation_always_has_a_finding_with_its_rates():
    report = judged(Counts(400, 1000, 100, 1000))
    (finding,) = report.findings
    assert (report.verdict, report.exit_code) == (Verdict.VIOLATED, 1)
    assert finding.measurement.tpr_interval[0] == pytest.approx(0.369469, abs=1e-6)
    assert finding.measurement.fpr_interval[1] == pytest.approx(0.120288, abs=1e-6)
    assert report.epsilon_ceiling == pytest.approx(5.601, abs=1e-3)


@pytest.mark.parametrize(("epsilon", "code"), [(3.2, 0), (3.3, 3)])
def test_a_claim_above_the_ceiling_is_inconclusive(epsilon, code):
    assert judged(Counts(50, 100, 50, 100), Claim(epsilon=epsilon)).exit_code == code


def test_an_incomplete_audit_can_refute_but_not_clear():
    assert judged(Counts(50, 100, 50, 100), complete=False).verdict is Verdict.INCONCLUSIVE
    assert judged(Counts(100, 100, 0, 100), complete=False).verdict is Verdict.VIOLATED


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
