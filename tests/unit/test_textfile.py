"""Specs and configuration, as editors save them."""

import pytest

from orchestrator.errors import InputError
from orchestrator.spec.policy import load_config
from orchestrator.textfile import decode

SPEC = '# coding: latin-1\nname = "Müller – 50 °C"\n\n[workload]\ncommand = "./train --size 8"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", [SPEC, SPEC.partition("\n")[2], '{"name": "é", "workload": {"builtin": "gemm"}}'])
def test_the_same_text_from_every_encoding(text, encoding):
    assert decode(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize("text", ["", "°", 'name = "日本語"', "\x1b[1mé\x1b[0m", SPEC + "\0" * 700])
def test_utf8_is_never_taken_for_anything_else(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_the_configuration_is_read_from_every_encoding_or_the_key_is_named(encoding, tmp_path):
    path = tmp_path / "config.toml"
    path.write_bytes('# Müller – 50 °C\r\nsocket_group = "gpu"\r\n'.encode(encoding))
    assert load_config(path).socket_group == "gpu"
    path.write_bytes('socket_group = "büro"'.encode(encoding))
    if encoding == "cp1252":
        with pytest.raises(InputError, match="socket_group has a character that is not UTF-8. Save the file"):
            load_config(path)
    else:
        assert load_config(path).socket_group == "büro"
