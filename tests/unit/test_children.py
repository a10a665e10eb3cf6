"""The framing between a parent and its child, with both ends in this process."""

import asyncio
import os
import socket

import pytest

from orchestrator.children import MOST_UNSENT, Link
from orchestrator.errors import InputError
from orchestrator.records import Setting


@pytest.fixture
def ends():
    links = [Link(one) for one in socket.socketpair()]
    yield links
    for link in links:
        link.close()


def test_values_and_errors_arrive_whole_and_in_order(ends):
    ours, theirs = ends
    ours.send(Setting(900, boost_mv=50))
    ours.send(InputError("It is taken", "Wait.", gpu="GPU-1"))
    assert theirs.receive(0) == Setting(900, boost_mv=50)
    error = theirs.receive(0)
    assert (type(error), str(error), error.cause, error.gpu) == (
        InputError,
        "It is taken. Wait.",
        "It is taken",
        "GPU-1",
    )
    assert theirs.receive(0) is None


def test_a_message_larger_than_the_socket_goes_out_while_its_sender_waits_for_the_answer(ends):
    ours, theirs = ends

    async def echo_length():
        theirs.post(len(await theirs.receive_on_loop(5)))

    async def both():
        ours.post("x" * 5_000_000)
        return (await asyncio.gather(ours.receive_on_loop(5), echo_length()))[0]

    assert asyncio.run(both()) == 5_000_000


def test_a_peer_that_does_not_read_blocks_nobody_and_gets_the_latest(ends):
    ours, theirs = ends
    for number in range(5 * MOST_UNSENT):
        ours.offer("a reading")
        ours.post(number)
    heard = []
    while ours.receive(0) is None and (message := theirs.receive(0)) is not None:
        heard.append(message)
    assert heard[-MOST_UNSENT:] == list(range(4 * MOST_UNSENT, 5 * MOST_UNSENT)) and heard.count("a reading") < 1000


def test_after_hanging_up_the_peer_can_still_be_heard(ends):
    ours, theirs = ends
    ours.hang_up()
    with pytest.raises(EOFError):
        theirs.receive(1)
    theirs.send("the GPU is back")
    theirs.close()
    assert ours.receive(1) == "the GPU is back"
    ours.send("to nobody")
    with pytest.raises(EOFError):
        ours.receive(1)


def test_another_descriptor_ends_the_wait(ends):
    readable, writable = os.pipe()
    os.write(writable, b".")
    assert ends[0].receive(None, [readable]) is None
    os.close(readable)
    os.close(writable)
