"""What a report leaves out of a command."""

import pytest

from orchestrator.spec.privacy import without_secrets


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "s3cret"],
        ["--hf_token=s3cret"],
        ["-c", "PGPASSWORD='s3cret too' run --auth s3cret"],
        ["postgresql://me:s3cret@db/x"],
        ["-H", "Authorization: Bearer s3cret"],
        ["hf_s3cretabcdefghijklmn"],
        ['{"api_key": "s3cret"}'],
    ],
)
def test_a_value_that_looks_secret_is_left_out(words):
    assert "s3cret" not in str(without_secrets({"workload": {"server": {"command": ["serve", *words]}}}))


def test_other_arguments_stay():
    spec = {"workload": {"command": ["serve", "--max-tokens", "64", "--keys=3", "http://localhost:80/v1"]}}
    assert without_secrets(spec) == spec
