"""A real gateway that keeps failing, on a clock that the test turns."""

import socket

import pytest

from tests.harness.server import wait_until
from trunkline.shared.launch import GatewayLaunch
from trunkline.shared.settings import Settings
from trunkline.supervision.folder import private_folder
from trunkline.supervision.port import Port
from trunkline.supervision.supervisor import GatewayService, back_off


def test_back_off_doubles_up_to_its_limit():
    assert [back_off(n) for n in (1, 2, 3, 4, 8, 10_000)] == [0, 0.5, 1, 2, 30, 30]


def test_connections_wait_for_a_gateway_for_a_bounded_time(tmp_path):
    port = Port("127.0.0.1", 0)
    service = GatewayService(GatewayLaunch(Settings(), str(tmp_path), 0, ()), port)  # no model
    service.has_served = True
    try:
        service.check(0)
        with socket.create_connection(("127.0.0.1", port.number), timeout=30) as waiting:
            service.check(16)
            wait_until(lambda: service.check(0) or not service.running, "it to fail twice")
            with pytest.raises(ConnectionResetError):
                waiting.recv(1)
    finally:
        service.kill()


def test_a_folder_in_use_is_private_and_left_alone():
    with private_folder() as first, private_folder() as second:
        assert (first.stat().st_mode & 0o777, second.stat().st_mode & 0o777) == (0o700, 0o700)
    assert not first.exists()
