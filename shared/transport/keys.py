"""CURVE keys: making them, and securing a socket with them.

Keys are written in hexadecimal, because ZMQ's own alphabet is full of characters that shells and
YAML interpret. All workers share one pair; each gateway may have its own.
"""

import logging
import re
from dataclasses import replace
from typing import Any, NamedTuple

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.shared.settings.pool import PoolSettings
from trunkline.shared.transport.addresses import Address

log = logging.getLogger(__name__)


class KeyPair(NamedTuple):
    public: str
    secret: str


def make_key_pair() -> KeyPair:
    public, secret = zmq.curve_keypair()
    return KeyPair(z85.decode(public).hex(), z85.decode(secret).hex())


def with_keys(settings: Settings) -> Settings:
    """Unless keys are given, make a set that lasts for this run."""
    if settings.pool.worker_secret_key or settings.pool.gateway_secret_key:
        return settings
    worker, gateway = make_key_pair(), make_key_pair()
    pool = replace(
        settings.pool,
        worker_secret_key=worker.secret,
        worker_public_key=worker.public,
        gateway_secret_key=gateway.secret,
        gateway_public_keys=(*settings.pool.gateway_public_keys, gateway.public),
    )
    return replace(settings, pool=pool)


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
            _dial(socket, *self._keys)


class WorkerKeys:
    """A worker's key and its list of gateways. CURVE alone admits whoever knows the public key."""

    def __init__(self, settings: PoolSettings, address: Address) -> None:
        """Raises StartupError. Needs no socket, so a worker can check before it loads a model."""
        self._door: _Door | None = None
        if address.scheme != "tcp":
            return
        if settings.worker_secret_key or settings.gateway_public_keys:
            secret = _read_key(settings.worker_secret_key, "--worker-secret-key")
            allowed = {
                _read_key(key, "--gateway-public-keys")
                for key in settings.gateway_public_keys or (None,)
            }
            refusal = "Refused a gateway: its key %s is not in --gateway-public-keys"
            self._door = _Door(secret, allowed, refusal)
        elif not address.local:
            raise StartupError(
                f"{address} is beyond loopback, so it needs --worker-secret-key and "
                "--gateway-public-keys; `trunkline keys` makes them"
            )

    def secure(self, socket: zmq.Socket[bytes]) -> None:
        if self._door:
            self._door.guard(socket)

    def close(self) -> None:
        if self._door:
            self._door.close()


class PeerKeys:
    """Workers know each other by the pair that they share. No gateway's key opens this door."""

    def __init__(self, settings: PoolSettings) -> None:
        self._secret: bytes | None = None
        self._door: _Door | None = None
        if settings.worker_secret_key:
            self._secret = _read_key(settings.worker_secret_key, "--worker-secret-key")

    def admit(self, socket: zmq.Socket[Any], address: Address) -> None:
        """Secure the one socket that listens."""
        if secret := self._secret_for(address):
            refusal = "Refused a KV transfer: the key %s is not the workers' own"
            self._door = _Door(secret, {zmq.curve_public(secret)}, refusal)
            self._door.guard(socket)

    def dial(self, socket: zmq.Socket[Any], address: Address) -> None:
        if secret := self._secret_for(address):
            _dial(socket, secret, zmq.curve_public(secret))

    def close(self) -> None:
        if self._door:
            self._door.close()

    def _secret_for(self, address: Address) -> bytes | None:
        """Raises ValueError if pages would leave this machine in the clear."""
        if self._secret is None and not address.local:
            raise ValueError(f"{address} is beyond loopback, so it needs --worker-secret-key")
        return self._secret if address.scheme == "tcp" else None


class _Door:
    def __init__(self, secret: bytes, allowed: set[bytes], refusal: str) -> None:
        self._secret = secret
        self._allowed = allowed
        self._refusal = refusal  # to log, with the key
        self._reported: bytes | None = None
        self._authenticator: ThreadAuthenticator | None = None

    def guard(self, socket: zmq.Socket[Any]) -> None:
        self._authenticator = ThreadAuthenticator(socket.context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback(credentials_provider=self)
        socket.set(zmq.CURVE_SECRETKEY, self._secret)
        socket.set(zmq.CURVE_SERVER, True)

    def callback(self, domain: str, key: bytes) -> bool:
        """The authenticator's question, on its thread: may this key connect?"""
        if key not in self._allowed and key != self._reported:
            self._reported = key
            log.warning(self._refusal, z85.decode(key).hex())
        return key in self._allowed

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()


def _dial(socket: zmq.Socket[Any], secret: bytes, server: bytes) -> None:
    socket.set(zmq.CURVE_SECRETKEY, secret)
    socket.set(zmq.CURVE_PUBLICKEY, zmq.curve_public(secret))
    socket.set(zmq.CURVE_SERVERKEY, server)


def _read_key(text: str | None, flag: str) -> bytes:
    if not text:
        raise StartupError(f"{flag} is missing; `trunkline keys` makes a full set")
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
        raise StartupError(f"{flag} must be 64 hexadecimal digits, as `trunkline keys` makes them")
    key: bytes = z85.encode(bytes.fromhex(text))
    return key
