import pytest

from orchestrator.errors import InputError
from orchestrator.gpu.simulated import cards
from orchestrator.records import Setting
from orchestrator.spec.settings import one_setting

H100 = cards.survey("h100")[0]


def test_units_shares_and_ends_are_read_as_in_a_spec():
    written = {"graphics_mhz": "1.2GHz", "memory_mhz": None, "power_limit_w": "50%"}
    assert one_setting(written, [H100]) == Setting(graphics_mhz=1200, power_limit_w=350)
    assert one_setting({"power_limit_w": "min"}, [H100]) == Setting(power_limit_w=H100.min_limit_w)
    assert one_setting({"graphics_mhz": None}, [H100]).untouched


def test_a_clock_that_the_card_lacks_becomes_its_nearest_with_a_warning():
    told = []
    assert one_setting({"graphics_mhz": 1204}, [H100], told.append) == Setting(graphics_mhz=1200)
    assert "1204" in told[0] and "1200" in told[0]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"power_limit_w": "9000"}, "--cap: 9000 is outside"),
        ({"graphics_mhz": "900,1200"}, "--clock: give one value"),
        ({"graphics_mhz": "all"}, "--clock: give one value"),
        ({"graphics_mhz": "fast"}, "--clock: 'fast' is not a clock"),
    ],
)
def test_a_refusal_names_the_flag(written, message):
    with pytest.raises(InputError, match=message):
        one_setting(written, [H100])
