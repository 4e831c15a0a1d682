"""CURVE keys: making them, and securing a socket with them.

Keys are written in hexadecimal, because ZMQ's own alphabet is full of characters that shells and
YAML interpret. All workers share one pair; each gateway may have its own.
"""

import logging
import re
from typing import NamedTuple

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from shared.child import StartupError
from shared.settings.pool import PoolSettings
from shared.transport.addresses import Address

log = logging.getLogger(__name__)


class KeyPair(NamedTuple):
    public: str
    secret: str


def make_key_pair() -> KeyPair:
    public, secret = zmq.curve_keypair()
    return KeyPair(z85.decode(public).hex(), z85.decode(secret).hex())


class GatewayKeys:
    """What a gateway shows to workers, and expects of them."""

    def __init__(self, settings: PoolSettings) -> None:
        self._keys: tuple[bytes, bytes] | None = None
        if settings.gateway_secret_key or settings.worker_public_key:
            self._keys = (
                _read_key(settings.gateway_secret_key, "--gateway-secret-key"),
                _read_key(settings.worker_public_key, "--worker-public-key"),
            )

    def check(self, address: Address) -> None:
        """Raises ValueError if prompts would leave this machine in the clear."""
        if self._keys is None and not address.local:
            raise ValueError(
                f"{address} is beyond loopback, so it needs --gateway-secret-key and "
                "--worker-public-key; `trunkline keys` makes them"
            )

    def secure(self, socket: zmq.Socket[bytes], address: Address) -> None:
        self.check(address)
        if self._keys and address.scheme == "tcp":
            secret, worker = self._keys
            socket.set(zmq.CURVE_SECRETKEY, secret)
            socket.set(zmq.CURVE_PUBLICKEY, zmq.curve_public(secret))
            socket.set(zmq.CURVE_SERVERKEY, worker)


class WorkerKeys:
    """A worker's key and its list of gateways. CURVE alone admits whoever knows the public key."""

    def __init__(self, settings: PoolSettings, address: Address) -> None:
        """Raises StartupError. Needs no socket, so a worker can check before it loads a model."""
        self._secret: bytes | None = None
        self._allowed: set[bytes] = set()
        self._reported: bytes | None = None
        self._authenticator: ThreadAuthenticator | None = None
        if address.scheme != "tcp":
            return
        if settings.worker_secret_key or settings.gateway_public_keys:
            self._secret = _read_key(settings.worker_secret_key, "--worker-secret-key")
            self._allowed = {
                _read_key(key, "--gateway-public-keys")
                for key in settings.gateway_public_keys or (None,)
            }
        elif not address.local:
            raise StartupError(
                f"{address} is beyond loopback, so it needs --worker-secret-key and "
                "--gateway-public-keys; `trunkline keys` makes them"
            )

    def secure(self, socket: zmq.Socket[bytes]) -> None:
        if self._secret is None:
            return
        self._authenticator = ThreadAuthenticator(socket.context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback(credentials_provider=self)
        socket.set(zmq.CURVE_SECRETKEY, self._secret)
        socket.set(zmq.CURVE_SERVER, True)

    def callback(self, domain: str, key: bytes) -> bool:
        """The authenticator's question, on its thread: may this gateway connect?"""
        if key not in self._allowed and key != self._reported:
            self._reported = key
            log.warning(
                "Refused a gateway: its key %s is not in --gateway-public-keys",
                z85.decode(key).hex(),
            )
        return key in self._allowed

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()


def _read_key(text: str | None, flag: str) -> bytes:
    if not text:
        raise StartupError(f"{flag} is missing; `trunkline keys` makes a full set")
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise StartupError(f"{flag} must be 64 hexadecimal digits, as `trunkline keys` makes them")
    key: bytes = z85.encode(bytes.fromhex(text))
    return key
