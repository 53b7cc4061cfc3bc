"""`Idempotency-Key` on a POST: a repeat by the same user gets the first answer, and does nothing."""

import json
from collections.abc import Callable
from typing import Any

from drf_spectacular.openapi import AutoSchema
from drf_spectacular.utils import OpenApiParameter
from rest_framework import exceptions
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.encoders import JSONEncoder

from core.services.idempotency import KEPT_FOR, Answer, KeyReused, digest, once

HEADER = "Idempotency-Key"


class KeyReusedError(exceptions.APIException):
    status_code = 422
    default_code = "idempotency_key_reused"
    default_detail = f"This {HEADER} was first sent with another request. Use a new key for each request."


def answer_once(request: Request, respond: Callable[[], Response]) -> Response:
    def act() -> Answer:
        response = respond()
        return Answer(response.status_code, json.loads(json.dumps(response.data, cls=JSONEncoder)))

    key = digest(request.user.pk, request.headers[HEADER])
    try:
        answer = once(key, digest(request.get_full_path(), request.data), act)
    except KeyReused:
        raise KeyReusedError from None
    headers = {"Idempotent-Replayed": "true"} if answer.is_repeat else None
    return Response(answer.content, answer.status, headers=headers)


class SchemaWithKey(AutoSchema):
    def get_override_parameters(self) -> list[Any]:
        if self.method != "POST":
            return []
        about = f"Any text. For {KEPT_FOR.days} days, a repeat gets the first answer and does nothing."
        return [OpenApiParameter(HEADER, str, OpenApiParameter.HEADER, description=about)]
