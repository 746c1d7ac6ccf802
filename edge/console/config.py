"""The configuration's `console` section."""

import ipaddress
from pathlib import Path

from pydantic import Field, field_validator, model_validator

from edge.formats.typed_yaml import FrozenModel


class MqttConfig(FrozenModel):
    host: str = Field(min_length=1)
    port: int = Field(default=1883, ge=1, le=65_535)
    topic: str = Field(default="sheetgate", pattern=r"^[^#+$\x00][^#+\x00]*$", max_length=200)
    username: str | None = None
    # A path rather than the password, because the configuration is copied into the audit trail.
    password_file: Path | None = None
    # The CA certificate that signed the broker's certificate. Setting it enables TLS.
    ca_certificate: Path | None = None


class ConsoleConfig(FrozenModel):
    port: int = Field(ge=0, le=65_535)
    address: str = "127.0.0.1"
    # Requires a login on loopback, for use behind a local proxy. Other addresses always require one.
    login: bool = False
    # None enables HTTPS if `address` is not loopback or `certificate` is set.
    https: bool | None = None
    certificate: Path | None = None
    private_key: Path | None = None
    library: Path | None = None
    recent_mb: float = Field(default=48, ge=0)
    mqtt: MqttConfig | None = None

    @field_validator("address")
    @classmethod
    def _normalise_address(cls, value: str) -> str:
        try:
            return str(ipaddress.ip_address("127.0.0.1" if value == "localhost" else value))
        except ValueError:
            raise ValueError(f"{value!r} is not an IP address. Give this machine's, or 0.0.0.0.") from None

    @model_validator(mode="after")
    def _validate_https_keys(self) -> "ConsoleConfig":
        if (self.certificate is None) != (self.private_key is None):
            raise ValueError("HTTPS needs both `certificate` and `private_key`. Add the other.")
        if self.https is False and self.certificate:
            raise ValueError("`https: false` contradicts `certificate`. Remove one of them.")
        return self

    @property
    def needs_login(self) -> bool:
        return self.login or not ipaddress.ip_address(self.address).is_loopback

    @property
    def uses_https(self) -> bool:
        if self.https is not None:
            return self.https
        return self.certificate is not None or not ipaddress.ip_address(self.address).is_loopback

    def format_url(self, port: int) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"{'https' if self.uses_https else 'http'}://{host}:{port}/"
