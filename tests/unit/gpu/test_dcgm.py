import pytest

from orchestrator.gpu.nvidia.dcgm import activity_in, listed_ids

DISCOVERY = """2 GPUs found.
+--------+------------------------------------------+
| GPU ID | Device Information                       |
+--------+------------------------------------------+
| 0      | Name: NVIDIA A100-SXM4-80GB              |
|        | PCI Bus ID: 00000000:07:00.0             |
|        | Device UUID: GPU-0a-1                    |
+--------+------------------------------------------+
| 11     | Name: NVIDIA A100-SXM4-80GB              |
|        | PCI Bus ID: 00000000:0F:00.0             |
|        | Device UUID: GPU-0b-2                    |
+--------+------------------------------------------+
1 NvSwitch found.
+-----------+
| Switch ID |
+-----------+
| 12        |
+-----------+
"""


def test_cards_are_matched_by_uuid_and_switches_are_not_cards():
    assert listed_ids(DISCOVERY) == {"GPU-0a-1": 0, "GPU-0b-2": 11}


def test_rows_are_averaged_as_percentages_and_a_blank_field_stays_missing():
    activity = activity_in(
        [
            "#Entity   GRACT        SMACT        TENSO        DRAMA        ",
            "ID                                                            ",
            "GPU 3     N/A          N/A          N/A          N/A          ",
            "GPU 3     1.000        0.900        N/A          0.250        ",
            "GPU-I 3   0.100        0.100        0.100        0.100        ",
            "GPU 3     0.980        0.920        N/A          0.350        ",
            "GPU 3     0.5",
        ]
    )
    assert (activity.graphics_pct, activity.sm_pct, activity.dram_pct) == pytest.approx((99, 91, 30))
    assert activity.tensor_pct is None


@pytest.mark.parametrize("lines", [[], ["GPU 0   N/A  N/A  N/A  N/A"], ["Error setting watches. Result: -33"]])
def test_no_row_is_no_reading(lines):
    assert activity_in(lines) is None
