import asyncio

import psutil
import pytest
import zmq
import zmq.asyncio

from trunkline.shared.settings.pool import PoolSettings
from trunkline.shared.transport import frames
from trunkline.shared.transport.addresses import Address, parse_address
from trunkline.shared.transport.keys import PeerKeys
from trunkline.workers.features.kv_transfer.connection import Connection
from trunkline.workers.features.kv_transfer.messages import Granted, Release, decode_call
from trunkline.workers.features.kv_transfer.transport import TransferError


@pytest.mark.timeout(60)
def test_senders_that_vanish_leave_no_socket_open_and_no_thread_of_zmq_stuck():
    """A monitor's event for a lane that is closing blocks that thread, if nobody reads it."""

    async def meet_and_lose(context):
        with context.socket(zmq.ROUTER) as sender:
            sender.bind("tcp://127.0.0.1:*")
            address = parse_address(sender.get_string(zmq.LAST_ENDPOINT))
            line = Connection(context, address, PeerKeys(PoolSettings()), lambda: None)
            for _ in range(8):
                line.widen()
                reply = asyncio.create_task(line.call(Release(b""), Granted))
                route, call = await sender.recv_multipart()
                answer = frames.encode((decode_call(call)[0], Granted()))
                await sender.send_multipart([route, answer, b""])
                await reply
        with pytest.raises(TransferError):
            await line.call(Release(b""), Granted)

    async def run():
        with zmq.asyncio.Context(4) as context:
            for _ in range(40):
                await meet_and_lose(context)

    before = psutil.Process().num_fds()
    asyncio.run(run())
    assert psutil.Process().num_fds() <= before


def test_without_keys_pages_do_not_leave_the_machine():
    with pytest.raises(ValueError, match="needs --worker-secret-key"):
        PeerKeys(PoolSettings()).dial(None, Address("tcp", "192.0.2.1", 1))
