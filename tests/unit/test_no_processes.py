import multiprocessing
import os
import subprocess

import pytest

WAYS = {
    "subprocess": lambda: subprocess.run(["true"], check=True),
    "system": lambda: os.system("true"),
    "posix_spawn": lambda: os.posix_spawnp("true", ["true"], {}),
    "multiprocessing": lambda: multiprocessing.get_context("spawn").Process(target=int).start(),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_unit_test_that_starts_a_process_fails(way):
    with pytest.raises(pytest.fail.Exception, match="tests/system"):
        WAYS[way]()
