"""The self-signed certificate that serves HTTPS where `console.certificate` is not set."""

import asyncio
import ipaddress
import logging
import re
import socket
import ssl
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from calibration.atomic_write import open_atomic

CERTIFICATE_NAME = "console.crt"
KEY_NAME = "console.key"
# Apple's clients refuse a server certificate that is valid for over 825 days.
VALIDITY = timedelta(days=800)
# Renewal is this long before expiry, and validity starts this long before issue.
CLOCK_MARGIN = timedelta(days=1)
CHECK_INTERVAL_S = 600.0
IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address
log = logging.getLogger(__name__)


class GeneratedCertificate:
    def __init__(self, state_dir: Path, address: str) -> None:
        self.certificate_path = state_dir / CERTIFICATE_NAME
        self.key_path = state_dir / KEY_NAME
        self._address = ipaddress.ip_address(address.partition("%")[0])

    def ensure_valid(self) -> x509.Certificate:
        """Return the stored certificate, after replacing one that is missing, damaged or about to expire."""
        key = self._load_or_create_key()
        with suppress(FileNotFoundError, ValueError, x509.ExtensionNotFound):
            stored = x509.load_pem_x509_certificate(self.certificate_path.read_bytes())
            names = stored.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            # The start of validity is not checked: a device without an RTC battery boots with a past date.
            if (
                stored.public_key() == key.public_key()
                and _get_seconds_to_renewal(stored) > 0
                and (self._address.is_unspecified or x509.IPAddress(self._address) in names)
            ):
                return stored
        addresses = list_local_addresses() if self._address.is_unspecified else [self._address]
        certificate = create_certificate(key, addresses, datetime.now(timezone.utc) + VALIDITY)
        with open_atomic(self.certificate_path) as file:
            file.write(certificate.public_bytes(serialization.Encoding.PEM))
        return certificate

    async def renew_periodically(self, context: ssl.SSLContext) -> None:
        """Keep the certificate of the listening `context` valid, without closing its connections."""
        while True:
            delay_s = CHECK_INTERVAL_S
            try:
                certificate = await asyncio.to_thread(self.ensure_valid)
                context.load_cert_chain(self.certificate_path, self.key_path)
                delay_s = min(delay_s, _get_seconds_to_renewal(certificate))
            except OSError as error:
                log.warning("%s could not be renewed: %s", self.certificate_path, error)
            await asyncio.sleep(delay_s)

    def _load_or_create_key(self) -> ec.EllipticCurvePrivateKey:
        with suppress(FileNotFoundError, ValueError, TypeError):
            stored = serialization.load_pem_private_key(self.key_path.read_bytes(), None)
            if isinstance(stored, ec.EllipticCurvePrivateKey):
                # A key restored from a backup can have other permissions.
                self.key_path.chmod(0o600)
                return stored
        key = ec.generate_private_key(ec.SECP256R1())
        with open_atomic(self.key_path) as file:
            Path(file.name).chmod(0o600)
            file.write(
                key.private_bytes(
                    serialization.Encoding.PEM,
                    serialization.PrivateFormat.PKCS8,
                    serialization.NoEncryption(),
                )
            )
        return key


def create_certificate(
    key: ec.EllipticCurvePrivateKey, addresses: list[IPAddress], expiry: datetime
) -> x509.Certificate:
    """Return a self-signed server certificate for `addresses` and this machine's host names."""
    host_name = socket.gethostname()
    host_names = [host_name, f"{host_name.partition('.')[0]}.local"] if host_name.isascii() else []
    names: list[x509.GeneralName] = [x509.DNSName(name) for name in dict.fromkeys([*host_names, "localhost"])]
    names += [x509.IPAddress(address) for address in addresses]
    # Clients look up a trusted certificate by its subject, so each appliance needs its own.
    serial_number = x509.random_serial_number()
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"sheetgate {serial_number:x}")])
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(serial_number)
        .not_valid_before(datetime.now(timezone.utc) - CLOCK_MARGIN)
        .not_valid_after(expiry)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        # Not a CA, so a client that trusts it does not trust certificates that its key signs for other hosts.
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )


def list_local_addresses() -> list[IPAddress]:
    """Return the addresses of this machine's interfaces, from the kernel's tables."""
    routes = Path("/proc/net/fib_trie").read_text()
    addresses = list(map(ipaddress.ip_address, re.findall(r"([\d.]+)\n\s+/32 host LOCAL", routes)))
    # The file is absent where IPv6 is disabled.
    with suppress(FileNotFoundError):
        lines = Path("/proc/net/if_inet6").read_text().splitlines()
        addresses += [ipaddress.IPv6Address(bytes.fromhex(line[:32])) for line in lines]
    return list(dict.fromkeys(addresses))


def _get_seconds_to_renewal(certificate: x509.Certificate) -> float:
    return (certificate.not_valid_after_utc - CLOCK_MARGIN - datetime.now(timezone.utc)).total_seconds()
