"""A short run of the chaos benchmark. Between them, the two databases meet every kind of fault."""

from tests.support.chaos import FAULTS, Chaos, Harm, take_the_database_away


def test_seeded_faults_lose_nothing_and_leave_nothing_changed(machine, database_url):
    if database_url.startswith("sqlite"):
        faults = FAULTS[::2]
    else:
        machine.env["SWEEPCTL_DATABASE_URL"] = database_url
        faults = (*FAULTS[1::2], take_the_database_away)
    tally = Chaos(machine, seed=1).run(len(faults), faults)
    assert tally.harm == Harm() and tally.under_a_setting > 0
