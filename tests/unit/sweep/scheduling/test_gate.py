from dataclasses import replace

import pytest

from orchestrator.errors import DeniedError, InputError
from orchestrator.gpu.simulated import cards
from orchestrator.records import Origin
from orchestrator.spec.gate import Demand, admit
from orchestrator.spec.policy import Config, Site
from orchestrator.validation import validate

SIMULATED = replace(cards.survey("h100")[0], power_limit_w=650)
REAL = replace(SIMULATED, origin=Origin.MEASURED)
VALUES = {"graphics_mhz": [600, 1200], "memory_mhz": [1593], "power_limit_w": [300, 600]}


def config(**policy):
    return validate(Config, {"policy": policy})


@pytest.mark.parametrize(
    ("key", "admits", "refuses"),
    [
        ("gpus", [0], [1]),
        ("gpus", [REAL.uuid.upper()], []),
        ("min_graphics_mhz", 600, 601),
        ("max_graphics_mhz", 1200, 1199),
        ("min_memory_mhz", 1593, 1594),
        ("max_memory_mhz", 1593, 1592),
        ("min_power_limit_w", 300, 301),
        ("max_power_limit_w", 600, 599),
    ],
)
def test_each_bound_holds_to_the_unit_wherever_a_setter_or_the_daemon_is_involved(key, admits, refuses):
    for gpu, through_daemon in ((REAL, True), (REAL, False), (SIMULATED, True)):
        admit(Demand([gpu], VALUES, through_daemon), config(**{key: admits}))
        with pytest.raises(DeniedError, match="site policy"):
            admit(Demand([gpu], VALUES, through_daemon), config(**{key: refuses}))
    admit(Demand([SIMULATED], VALUES, through_daemon=False), config(**{key: refuses}))


def test_only_those_who_borrow_the_daemon_s_rights_need_leave_to_raise_the_limit():
    raised = {"power_limit_w": [700]}
    with pytest.raises(DeniedError, match="above the 650 W"):
        admit(Demand([REAL], raised, through_daemon=True), config())
    admit(Demand([REAL], raised, through_daemon=True), config(allow_raising_power_limit=True))
    admit(Demand([REAL], raised, through_daemon=False), config())


def test_a_simulating_daemon_admits_no_real_gpu():
    admit(Demand([SIMULATED], VALUES, True), config(), simulated_only=True)
    with pytest.raises(DeniedError, match="--simulate"):
        admit(Demand([REAL], {}, True), config(), simulated_only=True)


def test_a_sensor_that_the_site_has_withdrawn_is_refused():
    demand = Demand([REAL], {}, True, ["node"])
    admit(demand, validate(Config, {"sensors": {"node": {"command": ["meter"]}}}))
    with pytest.raises(InputError, match=r"sensors\.node"):
        admit(demand, config())


def test_a_ticket_demands_every_value_that_it_may_set(new_ticket):
    ticket = new_ticket(sweep={"graphics_mhz": [900, 600], "power_limit_w": ["50%"]})
    assert ticket.knob_values == {"graphics_mhz": [600, 900], "power_limit_w": [350]}


@pytest.mark.parametrize("damage", [None, "", "[policy", "[policy]\ngpsu = [0, 1]"])
def test_an_edit_counts_at_once_and_a_broken_file_lifts_nothing(tmp_path, damage):
    path = tmp_path / "config.toml"
    site = Site(path)
    path.write_text("[policy]\ngpus = [0]\n")
    assert site.config.policy.gpus == [0] and site.problem is None
    path.unlink() if damage is None else path.write_text(damage)
    assert site.config.policy.gpus == [0] and "stays in force" in site.problem
    path.write_text("[policy]\n")
    assert site.config.policy.gpus is None and site.problem is None
