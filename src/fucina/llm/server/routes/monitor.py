"""What is served, and how it is doing. None of these waits for a model's step."""

from datetime import UTC, datetime
from typing import Any

import psutil
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from fucina.llm.server.errors import json_response
from fucina.llm.server.models import Served
from fucina.llm.server.service import Service, service_of
from fucina.version import VERSION

router = APIRouter()


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    return health_response(_state(service_of(request)))


def health_response(state: str) -> Response:
    return json_response({"status": state}, 200 if state == "ok" else 503)


@router.get("/status")
async def status(request: Request) -> Response:
    service = service_of(request)
    models = []
    for name, served in service.models.served.items():
        resident = service.models.residents.get(name)
        entry: dict[str, Any] = {"id": name, "loaded": bool(resident), "context": served.context}
        if resident:
            entry |= resident.runtime.status() | {"error": resident.fault and str(resident.fault)}
        models.append(entry)
    memory = {
        "budget_bytes": service.models.budget,
        "planned_bytes": sum(each.planned_bytes for each in service.models.residents.values()),
        "process_bytes": psutil.Process().memory_info().rss,
    }
    account = {"version": VERSION, "status": _state(service), "memory": memory, "models": models}
    return json_response(account)


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    text = generate_latest(service_of(request).metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    service = service_of(request)
    models = [_described(served, service) for served in service.models.served.values()]
    page = {"has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}
    return json_response({"object": "list", "data": models, **page})


@router.get("/v1/models/{name:path}")
async def show_model(request: Request, name: str) -> Response:
    service = service_of(request)
    return json_response(_described(service.models.find(name), service))


def _state(service: Service) -> str:
    return "failed" if service.models.fault else service.state


def _described(served: Served, service: Service) -> dict[str, Any]:
    """One object serves both APIs, and gives the context under each name that clients look for."""
    return {
        "id": served.name,
        "object": "model",
        "created": service.started,
        "owned_by": "fucina",
        "type": "model",
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
        "lifecycle": "active",
        **dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), served.context),
    }
