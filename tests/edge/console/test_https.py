"""HTTPS with the generated certificate. Every connection is to 127.0.0.1."""

import ipaddress
import ssl
from datetime import datetime, timedelta, timezone

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from pydantic import ValidationError

from edge.console import tls
from edge.console.config import ConsoleConfig
from tests.edge.console.conftest import add_user, configure_line, create_client, get_console_url
from tests.support.daemon_harness import wait_until

LOOPBACK = ipaddress.ip_address("127.0.0.1")


def store_expiring_certificate(generated, lifetime):
    generated.ensure_valid()
    key = serialization.load_pem_private_key(generated.key_path.read_bytes(), None)
    certificate = tls.create_certificate(key, [LOOPBACK], datetime.now(timezone.utc) + lifetime)
    generated.certificate_path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    return certificate


def fetch_certificate(harness):
    pem = ssl.get_server_certificate((str(LOOPBACK), httpx.URL(get_console_url(harness)).port))
    return x509.load_pem_x509_certificate(pem.encode())


def test_off_loopback_the_default_is_https_with_a_certificate_that_outlasts_a_restart(harness):
    configure_line(harness, console={"address": "0.0.0.0"})
    add_user(harness, "Monitor", "viewer")
    harness.start()
    url = get_console_url(harness)
    assert url.startswith("https://127.0.0.1:")
    with create_client(
        harness, verify=ssl.create_default_context(cafile=harness.state_dir / "console.crt")
    ) as api:
        response = api.post("/api/session", json={"name": "Monitor", "password": "Monitor's password"})
        assert "Secure" in response.headers["set-cookie"] and api.get("/api/live").is_success
        with pytest.raises(httpx.TransportError):
            api.get(f"{url.replace('https', 'http')}/healthz")
    assert (harness.state_dir / "console.key").stat().st_mode & 0o777 == 0o600
    certificate = fetch_certificate(harness)
    harness.stop()
    harness.start()
    assert fetch_certificate(harness) == certificate


def test_a_running_console_renews_its_certificate(harness):
    configure_line(harness, console={"https": True})
    harness.state_dir.mkdir()
    generated = tls.GeneratedCertificate(harness.state_dir, "127.0.0.1")
    expiring = store_expiring_certificate(generated, tls.CLOCK_MARGIN + timedelta(seconds=6))
    harness.start()
    wait_until(lambda: fetch_certificate(harness) != expiring, "the renewal")
    assert fetch_certificate(harness) == generated.ensure_valid()
    assert harness.count_log_lines("The console is at") == 1


def test_a_configured_certificate_is_served_and_none_is_generated(harness):
    supplied = tls.GeneratedCertificate(harness.directory, "127.0.0.1")
    certificate = supplied.ensure_valid()
    configure_line(
        harness, console={"address": "0.0.0.0", "certificate": "console.crt", "private_key": "console.key"}
    )
    harness.start()
    assert fetch_certificate(harness) == certificate and not list(harness.state_dir.glob("console.*"))


@pytest.mark.parametrize("fault", ["expired", "damaged certificate", "damaged key", "new address"])
def test_an_unusable_certificate_is_replaced(tmp_path, fault):
    generated = tls.GeneratedCertificate(tmp_path, "127.0.0.1")
    previous = store_expiring_certificate(generated, timedelta(hours=-1 if fault == "expired" else 100))
    if fault == "new address":
        generated = tls.GeneratedCertificate(tmp_path, "127.0.0.2")
    elif fault != "expired":
        (generated.key_path if fault == "damaged key" else generated.certificate_path).write_bytes(b"")
    renewed = generated.ensure_valid()
    assert renewed.not_valid_after_utc > previous.not_valid_after_utc + timedelta(days=700)
    # This raises if the key does not match.
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(generated.certificate_path, generated.key_path)


@pytest.mark.parametrize(
    ("settings", "scheme"),
    [
        ({}, "http"),
        ({"address": "::1", "login": True}, "http"),
        ({"address": "::"}, "https"),
        ({"address": "0.0.0.0", "https": False}, "http"),
        ({"certificate": "a", "private_key": "b"}, "https"),
    ],
)
def test_the_scheme_follows_the_configuration(settings, scheme):
    assert ConsoleConfig(port=1, **settings).format_url(1).startswith(f"{scheme}://")


def test_a_certificate_without_https_is_refused():
    with pytest.raises(ValidationError, match="contradicts `certificate`"):
        ConsoleConfig(port=1, https=False, certificate="a", private_key="b")
