"""Routes for the line's current state: live view, alarms, health check and Prometheus metrics."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from edge.console.dependencies import Context, Database, Operator, RawJsonResponse, authenticate
from edge.console.live import LiveSnapshot
from edge.console.messages import DaemonApi
from edge.console.metrics import render_metrics
from edge.formats.typed_yaml import FrozenModel

router = APIRouter(tags=["line"])


@router.get("/api/live", response_model=LiveSnapshot, dependencies=[Depends(authenticate)], name="live")
async def get_live_snapshot(context: Context) -> Response:
    """At most half a second old. Sheets are newest first."""
    return Response(await context.live.get_json(), media_type="application/json")


class Acknowledgement(FrozenModel):
    """`text` is the alarm's text as displayed, so that a later occurrence is not cleared unread."""

    text: str = Field(max_length=2000)


@router.post("/api/alarms/{name}/acknowledge", status_code=204)
def acknowledge_alarm(
    context: Context, user: Operator, name: Annotated[str, Path(max_length=40)], body: Acknowledgement
) -> None:
    """Clears one of the `latched_alarms` that `/api/live` lists."""
    context.daemon.call(DaemonApi.acknowledge_alarm, name, body.text, user.name)


@router.get(
    "/healthz",
    response_model=dict[str, str],
    responses={503: {"description": "No sheet can pass."}},
    name="health",
)
async def get_health(context: Context) -> RawJsonResponse:
    """200 while the line can inspect. It returns only the state, so it needs no login."""
    state = (await context.live.get_snapshot()).standing.state
    status = context.daemon.line_status
    return RawJsonResponse({"state": state}, 200 if status and status.is_ready and state != "fault" else 503)


@router.get(
    "/metrics", response_class=PlainTextResponse, dependencies=[Depends(authenticate)], name="metrics"
)
async def get_metrics(context: Context, database: Database) -> Response:
    snapshot = await context.live.get_snapshot()
    text = await asyncio.to_thread(render_metrics, database, snapshot, context.daemon.line_status)
    return Response(text, media_type="text/plain; version=0.0.4")
