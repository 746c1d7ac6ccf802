"""Publishes events over MQTT. The journal is the queue, so a broker or daemon outage loses none."""

import asyncio
import contextlib
import sqlite3
import time
from typing import Any, Literal

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from pydantic import BaseModel, ValidationError

from calibration.atomic_write import open_atomic
from edge.console.config import MqttConfig
from edge.console.dependencies import AppContext
from edge.console.messages import DaemonApi
from edge.console.schemas import encode_json
from edge.journal.database import open_journal_read_only
from edge.journal.sheets import convert_row_to_line

POLL_INTERVAL_S = 0.2
OUTAGE_TIMEOUT_S = 5.0
SAVE_INTERVAL_S = 5.0
BATCH_SIZE = 200
NO_RESPONSE = "It does not answer"
# A broker has many subscribers. Barcodes and details can identify a customer, so only the API has them.
SHEET_KEYS = ("number", "time", "job", "page", "copy", "verdict", "reason", "outcome", "score", "defects")
PRIVATE_DEFECT_KEYS = ("expected", "read")
# Sheets are published in order: the query stops at the first sheet that has no outcome yet.
FEED_QUERIES = {
    "sheet": """SELECT number AS id, * FROM sheets WHERE number > ? AND number < IFNULL(
        (SELECT MIN(number) FROM sheets WHERE outcome IS NULL), 1 << 62) ORDER BY number""",
    "event": "SELECT * FROM events WHERE id > ? ORDER BY id",
    "audit": "SELECT id, time, who, supervisor, job, subject, text FROM audit WHERE id > ? ORDER BY id",
}


class CursorFile(BaseModel):
    """The contents of `mqtt.json`: `places` maps each feed to the id of its last acknowledged row."""

    format_version: Literal[1] = 1
    places: dict[str, int]


class MqttPublisher:
    def __init__(self, context: AppContext, config: MqttConfig) -> None:
        self._context = context
        self._config = config
        self._topic = config.topic.rstrip("/")
        self._client = Client(CallbackAPIVersion.VERSION2)
        self._client.on_connect = self._handle_connect
        self._published_state: bytes | None = None
        self._problem = NO_RESPONSE
        # Each counter has a single writing thread, so neither needs a lock.
        self._sent_count = self._acknowledged_count = 0
        self._client.on_publish = self._count_acknowledgement
        self._cursor_path = context.config.state_dir / "mqtt.json"
        self._cursors = self._load_cursors()
        self._saved_cursors: dict[str, int] = {}
        self._saved_s = 0.0

    async def run(self) -> None:
        try:
            self._connect()
        except (OSError, ValueError) as error:
            await self._set_alarm(f"console.mqtt: {error}. Check its host, password_file and ca_certificate.")
            await asyncio.Future()
        connected_s = time.monotonic()
        is_alarm_set = False
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            if self._client.is_connected():
                connected_s = time.monotonic()
                await self._publish()
            is_outage = time.monotonic() - connected_s > OUTAGE_TIMEOUT_S
            if is_outage != is_alarm_set:
                is_alarm_set = is_outage
                broker = f"{self._config.host}:{self._config.port}"
                message = f"{broker}: {self._problem}. Check the broker. Events wait for it in the journal."
                await self._set_alarm(message if is_outage else None)

    def _connect(self) -> None:
        config = self._config
        client = self._client
        path = config.password_file
        client.username_pw_set(config.username, path.read_text("utf-8-sig").strip("\r\n") if path else None)
        if config.ca_certificate:
            client.tls_set(str(config.ca_certificate))
        client.will_set(f"{self._topic}/state", encode_json({"state": "offline"}), qos=1, retain=True)
        client.reconnect_delay_set(1, 5)
        client.connect_async(config.host, config.port, keepalive=15)
        client.loop_start()

    def _handle_connect(
        self, client: Client, user_data: Any, flags: Any, reason: Any, properties: Any
    ) -> None:
        self._published_state = None
        self._problem = str(reason) if reason.is_failure else NO_RESPONSE

    async def _set_alarm(self, problem: str | None) -> None:
        await asyncio.to_thread(self._context.daemon.call, DaemonApi.set_alarm, problem, "mqtt")

    async def _publish(self) -> None:
        if self._acknowledged_count >= self._sent_count:
            await asyncio.to_thread(self._publish_new_rows)
        line_state = (await self._context.live.get_snapshot()).standing
        if (state := encode_json(line_state)) != self._published_state:
            self._published_state = state
            self._send("state", state, retain=True)

    def _publish_new_rows(self) -> None:
        if self._cursors != self._saved_cursors and time.monotonic() - self._saved_s > SAVE_INTERVAL_S:
            self._saved_cursors = dict(self._cursors)
            self._saved_s = time.monotonic()
            # If the disk is full, the only effect is that more messages are repeated after a restart.
            with contextlib.suppress(OSError), open_atomic(self._cursor_path) as file:
                file.write(CursorFile(places=self._cursors).model_dump_json().encode())
        with open_journal_read_only(self._context.config.state_dir) as database:
            for feed, query in FEED_QUERIES.items():
                for row in database.execute(f"{query} LIMIT {BATCH_SIZE}", (self._cursors[feed],)).fetchall():
                    self._send(feed, encode_json(_build_sheet_payload(row) if feed == "sheet" else dict(row)))
                    self._cursors[feed] = row["id"]

    def _send(self, subtopic: str, payload: bytes, retain: bool = False) -> None:
        """Publish at QoS 1: the client resends after a reconnection until the broker acknowledges."""
        self._sent_count += 1
        self._client.publish(f"{self._topic}/{subtopic}", payload, qos=1, retain=retain)

    def _count_acknowledgement(self, *acknowledgement: Any) -> None:
        self._acknowledged_count += 1

    def _load_cursors(self) -> dict[str, int]:
        """Return each feed's saved cursor. Without one, publishing starts after the newest row."""
        with open_journal_read_only(self._context.config.state_dir) as database:
            last_ids = {
                feed: database.execute(f"SELECT IFNULL(MAX(rowid), 0) FROM {table}").fetchone()[0]
                for feed, table in (("sheet", "sheets"), ("event", "events"), ("audit", "audit"))
            }
        try:
            saved = CursorFile.model_validate_json(self._cursor_path.read_bytes()).places
        except (OSError, ValidationError):
            return last_ids
        return {feed: min(last_id, saved.get(feed, last_id)) for feed, last_id in last_ids.items()}


def _build_sheet_payload(row: sqlite3.Row) -> dict[str, Any]:
    record = convert_row_to_line(row, running=True)
    defects = [
        {key: value for key, value in defect.items() if key not in PRIVATE_DEFECT_KEYS}
        for defect in record["defects"]
    ]
    return {key: record.get(key) for key in SHEET_KEYS} | {"defects": defects}
