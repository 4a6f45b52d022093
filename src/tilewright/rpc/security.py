"""The start of a connection: in the clear, or in TLS once each end has proved a shared secret.

The certificate is made for one process and vouches for nothing. Each proof covers its fingerprint, so someone in the
middle, who must show a certificate of their own, can't pass a proof on. The client's comes first, so that merely
reaching a server yields nothing to test guesses against.
"""

from __future__ import annotations

import datetime
import hashlib
import hmac
import os
import secrets
import time
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.files import scratch_folder
from tilewright.rpc.channel import STALL_SECONDS, Address, Broken, Channel, dial, show
from tilewright.runtime.device import import_extra

SECRET_VARIABLE = "TILEWRIGHT_RPC_SECRET"
SHORTEST_SECRET = 16
# "TWS1", whose digit is the version of this exchange.
SECURE_MAGIC = 0x31535754
_NONCE_BYTES = _PROOF_BYTES = 32


class Refused(Error):
    """The two ends disagree about the secret, so trying again is pointless."""


def find_secret(given: str | None) -> str:
    """None stands for the environment's, and the empty string for no secret."""
    secret = os.environ.get(SECRET_VARIABLE, "") if given is None else given
    if not isinstance(secret, str) or 0 < len(secret) < SHORTEST_SECRET:
        raise Error(
            f"a secret is a text of at least {SHORTEST_SECRET} characters; "
            "make one with: python -c 'import secrets; print(secrets.token_hex())'"
        )
    return secret


def _proof(secret: str, role: bytes, nonces: bytes | bytearray, certificate: bytes) -> bytes:
    return hmac.digest(os.fsencode(secret), role + nonces + hashlib.sha256(certificate).digest(), "sha256")


def _encrypt(channel: Channel, context: Any, server_side: bool) -> None:
    try:
        channel.socket, channel.is_encrypted = context.wrap_socket(channel.socket, server_side=server_side), True
    except OSError as error:
        raise Broken(f"encryption could not be set up ({error})") from None


def _context(server_side: bool) -> Any:
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname, context.verify_mode = ssl.TLSVersion.TLSv1_3, False, ssl.CERT_NONE
    return context


def open_channel(address: Address, secret: str, stall_seconds: float = STALL_SECONDS, patient: bool = False) -> Channel:
    """A client's end. With a secret it never falls back to the clear. If `patient`, it waits for a busy server."""
    channel = dial(address, stall_seconds)
    try:
        if secret:
            _prove_to_server(channel, address, secret, patient)
    except BaseException:
        channel.close()
        raise
    return channel


def _prove_to_server(channel: Channel, address: Address, secret: str, patient: bool) -> None:
    try:
        channel.send_integer(SECURE_MAGIC)
        answer = channel.read_integer(patient)
    except Broken as error:
        raise Broken(f"{show(address)} didn't answer an offer of encryption, as if it had no secret: {error}") from None
    if answer != SECURE_MAGIC:
        raise Refused(f"{show(address)} has no secret, but this end has one (see {SECRET_VARIABLE})")
    _encrypt(channel, _context(False), False)
    certificate = channel.socket.getpeercert(True)  # type: ignore[attr-defined]
    ours = secrets.token_bytes(_NONCE_BYTES)
    nonces = channel.read(_NONCE_BYTES) + ours
    channel.send(ours + _proof(secret, b"client", nonces, certificate))
    if not hmac.compare_digest(channel.read(_PROOF_BYTES), _proof(secret, b"server", nonces, certificate)):
        raise Refused(f"{show(address)} has another secret than this end")


def require_answer(answer: int, expected: int, address: Address, what: str) -> None:
    if answer == SECURE_MAGIC:
        raise Refused(f"{show(address)} requires a secret: set {SECRET_VARIABLE}")
    if answer != expected:
        raise Broken(f"{show(address)} is not {what}")


class Gate:
    """A listener's end."""

    def __init__(self, secret: str) -> None:
        self._secret = secret
        if secret:
            self._context, self._certificate = _throw_away_identity()

    def admit(self, channel: Channel, magic: int) -> None:
        """Reads up to the protocol's own `magic` number. The caller lifts the deadline that this sets."""
        channel.deadline = time.monotonic() + STALL_SECONDS
        first = channel.read_integer()
        if self._secret:
            channel.send_integer(SECURE_MAGIC)
            if first != SECURE_MAGIC:
                raise Refused("the peer has no secret")
            self._check_client(channel)
            first = channel.read_integer()
        elif first == SECURE_MAGIC:
            channel.send_integer(0)
            raise Refused("the peer has a secret, but this end has none")
        if first != magic:
            raise Broken("the peer speaks another protocol")

    def _check_client(self, channel: Channel) -> None:
        _encrypt(channel, self._context, True)
        channel.send(ours := secrets.token_bytes(_NONCE_BYTES))
        nonces = ours + channel.read(_NONCE_BYTES)
        if not hmac.compare_digest(
            channel.read(_PROOF_BYTES), _proof(self._secret, b"client", nonces, self._certificate)
        ):
            channel.send(bytes(_PROOF_BYTES))
            raise Refused("the peer has another secret")
        channel.send(_proof(self._secret, b"server", nonces, self._certificate))


def _throw_away_identity() -> tuple[Any, bytes]:
    x509, curves, hashes, forms = (
        import_extra(f"cryptography.{name}", "rpc")
        for name in ("x509", *(f"hazmat.primitives.{part}" for part in ("asymmetric.ec", "hashes", "serialization")))
    )
    key = curves.generate_private_key(curves.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=tilewright"), datetime.datetime.now(datetime.timezone.utc)
    builder = x509.CertificateBuilder().subject_name(name).issuer_name(name).public_key(key.public_key())
    builder = builder.serial_number(x509.random_serial_number()).not_valid_before(now)
    certificate = builder.not_valid_after(now + datetime.timedelta(days=3650)).sign(key, hashes.SHA256())
    # The ssl module reads keys only from files, so this one touches the disk under a password that doesn't.
    password, context = secrets.token_hex().encode(), _context(True)
    locked = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.BestAvailableEncryption(password))
    with scratch_folder() as folder:
        (file := Path(folder, "identity.pem")).write_bytes(locked + certificate.public_bytes(forms.Encoding.PEM))
        context.load_cert_chain(file, password=password)
    context.num_tickets = 0
    return context, certificate.public_bytes(forms.Encoding.DER)
