"""Password checks, lockouts and sessions, for browser cookies and HTTP Basic authentication."""

import hmac
import secrets
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from fastapi import HTTPException

from edge.console.auth.accounts import Account, Accounts, normalise_user_name
from edge.console.auth.roles import Role

SESSION_LIFETIME_S = 12 * 3600
MAX_SESSIONS = 200
MAX_FAILURES = 5
LOCKOUT_S = 30.0
# Verified for unknown names, so that response time does not reveal which names exist.
DUMMY_ACCOUNT = Account(role=Role.VIEWER, salt="00", scrypt="")


@dataclass(frozen=True)
class User:
    name: str
    role: Role


# The user of an unauthenticated request where no login is required.
LOCAL_USER = User("console", Role.OPERATOR)


class SessionManager:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._hash_lock = threading.Lock()
        self._secret = secrets.token_bytes(32)
        # Token -> (user name, account, monotonic expiry time).
        self._sessions: dict[str, tuple[str, Account, float]] = {}
        # (client address, user name) -> (failure count, monotonic time of the last failure).
        self._failures: dict[tuple[str, str], tuple[int, float]] = {}

    @property
    def accounts(self) -> dict[str, Account]:
        return Accounts.read(self._state_dir).people

    @property
    def has_supervisor(self) -> bool:
        return any(account.role is Role.SUPERVISOR for account in self.accounts.values())

    def authenticate(self, name: str, password: str, client_address: str) -> User:
        # HTTP Basic sends the password with every request and scrypt is slow by design, so a successful check
        # is cached as a session.
        token = hmac.new(self._secret, repr((name, password)).encode(), "sha256").hexdigest()
        return self.find_user(token) or self._open_session(token, name, password, client_address)

    def sign_in(self, name: str, password: str, client_address: str) -> str:
        token = secrets.token_urlsafe(32)
        self._open_session(token, name, password, client_address)
        return token

    def sign_out(self, token: str) -> None:
        self._sessions.pop(token, None)

    def find_user(self, token: str) -> User | None:
        """Return the session's user, or None if it has expired or its account was removed or changed."""
        name, account, expiry_s = self._sessions.get(token, ("", DUMMY_ACCOUNT, 0.0))
        if time.monotonic() < expiry_s and self.accounts.get(name) == account:
            return User(name, account.role)
        return None

    def _open_session(self, token: str, name: str, password: str, client_address: str) -> User:
        name = normalise_user_name(name)
        with self._hash_lock:
            now_s = time.monotonic()
            self._failures = {
                key: entry for key, entry in self._failures.items() if now_s - entry[1] < LOCKOUT_S
            }
            failure_count = self._failures.get((client_address, name), (0, 0.0))[0]
            if failure_count >= MAX_FAILURES:
                raise HTTPException(429, f"Too many wrong passwords. Wait {LOCKOUT_S:.0f} seconds.")
            account = self.accounts.get(name, DUMMY_ACCOUNT)
            if not account.verify_password(password):
                self._failures[client_address, name] = failure_count + 1, now_s
                raise HTTPException(401, "That name and password don't match.")
            self._sessions[token] = name, account, now_s + SESSION_LIFETIME_S
            if len(self._sessions) > MAX_SESSIONS:
                self.sign_out(next(iter(self._sessions)))
        return User(name, account.role)
