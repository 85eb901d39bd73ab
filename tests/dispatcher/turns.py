"""Calls, and the turns and steps that hold them."""

import json


def read(path):
    return "read", {"file_path": str(path)}


def write(path, content):
    return "write", {"file_path": str(path), "content": content}


def edit(path, old, new):
    return "edit", {"file_path": str(path), "old_string": old, "new_string": new}


def bash(command, **more):
    return "bash", {"command": command, **more}


def step(call, **more):
    return {"tool": call[0], "arguments": call[1], **more}


def steps(*each, **options):
    listed = [item if isinstance(item, dict) else step(item) for item in each]
    return {"steps": listed, "stopOnError": False} | options


def _text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def chat(*calls):
    tool_calls = [
        {"id": f"c{n}", "type": "function", "function": {"name": name, "arguments": _text(raw)}}
        for n, (name, raw) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": tool_calls}


def chat_response(*calls, finish_reason="tool_calls"):
    choice = {"index": 0, "message": chat(*calls), "finish_reason": finish_reason}
    return {"id": "r", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}


def responses(*calls, status="completed"):
    output = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "secret"}]
    output += [
        {
            "type": "function_call",
            "id": f"fc_{n}",
            "call_id": f"c{n}",
            "name": name,
            "arguments": _text(raw),
            "status": "completed",
        }
        for n, (name, raw) in enumerate(calls)
    ]
    return {
        "id": "r",
        "object": "response",
        "created_at": 1,
        "model": "m",
        "status": status,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def messages(*calls, stop_reason="tool_use"):
    content = [{"type": "thinking", "thinking": "Let me see.", "signature": "c2ln"}]
    content += [
        {"type": "tool_use", "id": f"c{n}", "name": name, "input": raw}
        for n, (name, raw) in enumerate(calls)
    ]
    return {
        "id": "r",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": content,
        "stop_reason": stop_reason,
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


def statuses(result):
    return [call.status for call in result.calls]


def texts(result):
    return [call.text for call in result.calls]
