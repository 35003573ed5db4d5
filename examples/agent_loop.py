"""An agent's loop, in the message format of Anthropic's API.

The model here is a script, so that this runs without a key. For a real one, replace `ask` with
`client.messages.create(model=..., max_tokens=..., tools=tools, messages=messages)`, and return
`.model_dump(exclude_none=True)["content"]` of that.
"""

import hutch

SCRIPT = [
    ("write_file", {"path": "numbers.txt", "content": "3 1 4 1 5"}),
    ("run_code", {"code": "numbers = open('numbers.txt').read().split()\nsum(numbers)"}),
    ("run_code", {"code": "sum(map(int, numbers))"}),
]


def ask(messages, tools):
    turn = len(messages) // 2
    if turn == len(SCRIPT):
        return [{"type": "text", "text": "They add up to 14."}]
    name, arguments = SCRIPT[turn]
    return [{"type": "tool_use", "id": f"call_{turn}", "name": name, "input": arguments}]


def carry_out(tool, call):
    answer = tool.call(call["input"])
    print(f"> {tool.name} {call['input']}\n{answer.text}\n")
    content = [{"type": "text", "text": answer.text}]
    for image in answer.images:
        source = {"type": "base64", "media_type": image.mime, "data": image.base64}
        content.append({"type": "image", "source": source})
    return {
        "type": "tool_result",
        "tool_use_id": call["id"],
        "content": content,
        "is_error": answer.is_error,
    }


with hutch.Sandbox() as box:
    tools = {tool.name: tool for tool in hutch.tools.create(box)}
    messages = [{"role": "user", "content": "Add up 3, 1, 4, 1 and 5."}]
    while True:
        reply = ask(messages, [tool.to_anthropic() for tool in tools.values()])
        if not (calls := [block for block in reply if block["type"] == "tool_use"]):
            break
        results = [carry_out(tools[call["name"]], call) for call in calls]
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": results}]
    print(reply[-1]["text"])
