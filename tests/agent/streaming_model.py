"""The scripted server for coding agents: streamed Responses for Codex, and Messages for Claude Code."""

import json
from types import MappingProxyType

from tests.support.scripted_model import Handler, calls_of


class StreamingHandler(Handler):
    apis = MappingProxyType({"/v1/responses": "responses", "/v1/messages": "messages"})

    def reply(self, api, step, tag):
        events = _message(step, tag) if api == "messages" else _response(super().reply(api, step, tag))
        return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()

    def send_response(self, code, message=None):
        self.streams = code == 200
        super().send_response(code, message)

    def send_header(self, name, value):
        super().send_header(name, "text/event-stream" if name == "Content-Type" and self.streams else value)


def _response(response):
    yield {"type": "response.created", "response": {"id": response["id"]}}
    for item in response["output"]:
        if item["type"] == "function_call" and item["name"].startswith("mcp__"):
            item["namespace"], _, item["name"] = item["name"].rpartition("__")
        elif item.get("name") == "exec":  # Codex's own tool, which takes JavaScript
            item["type"], item["input"] = "custom_tool_call", item.pop("arguments")
        yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": response}


def _message(step, tag):
    fed, written, cached = step.usage
    usage = {"input_tokens": fed - cached, "cache_read_input_tokens": cached, "output_tokens": 1}
    message = {"id": f"msg_{tag}", "type": "message", "role": "assistant", "model": "claude-sonnet-4-5"}
    yield {"type": "message_start", "message": message | {"content": [], "usage": usage}}
    blocks = [({"type": "text", "text": ""}, {"type": "text_delta", "text": step.text})] if step.text else []
    for call_id, name, arguments in calls_of(step, tag):
        block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        blocks.append((block, {"type": "input_json_delta", "partial_json": arguments}))
    for index, (block, delta) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    reason = {"stop_reason": "tool_use" if step.calls else "end_turn"}
    yield {"type": "message_delta", "delta": reason, "usage": {"output_tokens": written}}
    yield {"type": "message_stop"}
