"""POST /v1/responses"""

import secrets

from starlette.responses import Response

from actors.frontend.conversation import Conversation
from actors.requests import InvalidRequestError
from cluster.api.endpoint import Call
from cluster.api.limits import check_reply, check_sizes
from cluster.api.responses.bodies import ResponseBody
from cluster.api.responses.replies import ResponseWriter
from cluster.api.responses.tools import Toolbox
from cluster.api.transport import EventStream, WholeReply


async def create_response(call: Call, body: ResponseBody) -> Response:
    """Write the next items of a conversation."""
    limits = call.served.limits

    def prepare() -> ResponseWriter:
        toolbox = Toolbox(body.tools)
        check_sizes({"messages": body.input, "tools": toolbox.functions}, limits)
        prompts = [call.encoder.chat(body.as_chat(body.input, toolbox))]
        conversation = Conversation(
            call.service, call.encoder, prompts, body.as_generation(), policy=call.policy
        )
        check_reply("max_tokens", conversation.most_tokens, limits)
        return ResponseWriter(call, f"resp_{secrets.token_hex(24)}", body.echoed(), toolbox, conversation)

    try:
        writer = await call.prepare(prepare)
        if body.stream:
            return await EventStream.start(writer.events(), limits.max_stall_s, writer.failure)
        return WholeReply([await writer.whole()], limits.max_stall_s)
    except InvalidRequestError as error:
        error.field = body.own_name(error.field)
        raise
