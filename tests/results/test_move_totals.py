import itertools
import math
from dataclasses import replace

import pytest

from harness.core.events import Assignment, AssignmentEnd, Attempt, Comparison, Measurement, Spend
from harness.core.records import CaseTime, Pairing, Verdict
from harness.results.history import History
from harness.results.moves import MoveTotals, move_totals
from tests.support.synthetic import RANKING, synthetic

clock = itertools.count(1)


def assigned(id, move, proposer="m", ranking=RANKING):
    return Assignment(id=id, ranking=ranking, parents=(), idea="", move=move, reason="", proposer=proposer)


def made(id, us, assignment="", origin="model", status="ok", checks=1):
    verdict = Verdict(status, "", "", (CaseTime("only", us, 0.0),), status == "ok", checks, device_seconds=2)
    return [
        Attempt(source=id, ranking=RANKING, origin=origin, assignment=assignment, time=next(clock)),
        Measurement(source=id, ranking=RANKING, verdict=verdict, time=next(clock)),
    ]


def paired(challenger, incumbent, ratio, gain=True):
    outcome = {"pairing": Pairing(device_seconds=5), "gain": gain, "ratio": ratio, "p_value": 0.0}
    return Comparison(
        challenger=challenger, incumbent=incumbent, ranking=RANKING, time=next(clock), **outcome
    )


def test_each_kind_has_its_own_cost_and_the_gain_of_its_pairings():
    events = [
        *made("seed", 100, origin="seed"),
        assigned("1", "structural"),
        Spend(id="bound", model="m", usd=9.0, tokens=900, assignment="1", in_flight=True),
        Spend(model="m", usd=0.5, tokens=10, assignment="1", replaces="bound"),
        *made("a", 40, "1"),
        paired("a", "seed", 0.5),  # the pairing counts, and not the lucky score
        assigned("2", "exploit", "tuner"),
        *made("b", 39, "2", "tuner", checks=2),  # newer checks leave the earlier gain standing
        paired("b", "a", 0.8),
        paired("b", "seed", 0.4),  # as a promotion does
        paired("a", "seed", 0.5),  # and one of a former leader
        assigned("3", "exploit"),
        Spend(model="m", usd=None, tokens=7, assignment="3"),
        Attempt(source="a", ranking=RANKING, origin="model", assignment="3", time=next(clock)),
        *made("lucky", 30, "3"),
        paired("lucky", "b", 0.99, gain=False),
        *made("wrong", 10, "3"),
        paired("wrong", "b", 0.25),
        made("wrong", 10, status="wrong")[1],
        assigned("4", "structural", "advisor"),
        assigned("5", "repair", ranking=replace(RANKING, device="another")),
        Spend(model="m", usd=3.0, tokens=1, assignment="5"),
    ]
    assert move_totals(History(events), RANKING.name) == [
        MoveTotals("exploit", 1, 2, unpriced_tokens=7, device_seconds=16),
        MoveTotals("structural", 1, 1, usd=0.5, device_seconds=12, leads=1, factor=2.0),
        MoveTotals("tuner", 1, 1, device_seconds=12, leads=1, factor=1.25),
        MoveTotals("advisor", 1),
        MoveTotals("seed", 0, 1, device_seconds=2),
    ]


@pytest.mark.parametrize(
    ("after", "counted"),
    [
        ([], 0),
        ([AssignmentEnd(assignment="1")], 0),
        ([AssignmentEnd(assignment="1", note="Nothing to gain.")], 1),
        ([Spend(model="m", usd=0.0, tokens=1, assignment="1")], 1),
        (made("a", 40, "1"), 1),
    ],
)
@pytest.mark.parametrize("unconfirmed", ["in_flight", "estimated"])
def test_an_assignment_that_got_no_reply_costs_but_does_not_count(unconfirmed, after, counted):
    call = Spend(model="m", usd=2.0, tokens=9, assignment="1", **{unconfirmed: True})
    (totals,) = move_totals(History([assigned("1", "exploit"), call, *after]), RANKING.name)
    assert (totals.assignments, totals.usd) == (counted, 2.0)


@pytest.mark.parametrize("seed", range(5))
def test_the_kinds_add_up_to_the_whole_ranking(seed):
    history = synthetic(80, seed, lines=3).history()
    totals = move_totals(history, RANKING.name)
    first = history.record(RANKING.name, history.events(Attempt)[0].source)
    whole_gain = first.score_us / history.leader(RANKING.name).score_us
    assert math.prod(each.factor for each in totals) == pytest.approx(whole_gain)
    assert sum(each.candidates for each in totals) == 80
    assert sum(each.assignments for each in totals) == len(history.events(Assignment))
