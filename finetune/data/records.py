"""From a row of any known shape to a document or a chat."""

from dataclasses import dataclass
from typing import Any

from finetune.data.columns import Layout, plain_name
from finetune.data.faults import RowError, excerpt
from finetune.data.messages import Message, as_list, as_text, is_message, read_messages, read_tools


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]]
    bare: bool = False  # a prompt and its completion, which a model without a template gets as they are


Record = str | Chat | tuple[Chat, Chat]  # a document, a chat, or one with the chosen and one with the rejected answer


def read_record(row: dict[str, Any], layout: Layout, default_system: str | None) -> Record:
    cells = {part: row[key] for part, key in layout.columns.items()}
    if "text" in cells:
        return as_text(cells["text"], "the text")
    if "chosen" not in cells:
        return _chat(cells, layout, default_system)
    chosen, rejected = (_chat(_answered(cells, side), layout, default_system) for side in ("chosen", "rejected"))
    if chosen.messages and rejected.messages and chosen.messages[:-1] != rejected.messages[:-1]:
        raise RowError("chosen and rejected must be one chat with different last replies, but they differ earlier")
    return chosen, rejected


def _answered(cells: dict[str, Any], side: str) -> dict[str, Any]:
    """The cells of a supervised row with that side's answer."""
    if _side(cells[side], "assistant", f"the {side} answer")[0].role != "assistant":  # it is the whole chat
        return {**cells, "messages": cells[side]}
    if "messages" not in cells and "prompt" not in cells:
        raise RowError(f"the {side} answer has no prompt: name its column in data.columns.prompt")
    prompt = as_list(cells["messages"], "the messages") or "" if "messages" in cells else cells["prompt"]
    return {
        **{part: cell for part, cell in cells.items() if part != "messages"},
        "prompt": prompt,
        "completion": cells[side],
    }


def _chat(cells: dict[str, Any], layout: Layout, default_system: str | None) -> Chat:
    """A pair with an empty side is a chat without messages."""
    tools = read_tools(cells["tools"]) if "tools" in cells else []
    if "messages" in cells:
        chat = Chat(read_messages(cells["messages"]), tools)
    else:
        messages = _pair(cells)
        instructed = plain_name(layout.columns.get("prompt", "")) == "instruction"
        chat = Chat(messages, tools, bare=len(messages) == 2 and not instructed and isinstance(cells["prompt"], str))
    system = as_text(cells.get("system"), "the system prompt")
    system = system if system.strip() else default_system or ""
    if system and chat.messages and chat.messages[0].role != "system":
        chat.messages.insert(0, Message("system", system))
    return chat


def _pair(cells: dict[str, Any]) -> list[Message]:
    prompt = _side(cells["prompt"], "user", "the prompt")
    completion = _side(cells["completion"], "assistant", "the completion")
    if (extra := as_text(cells.get("input"), "the input")).strip():
        prompt[-1].content = f"{prompt[-1].content}\n\n{extra}" if prompt[-1].content else extra
    if not prompt[-1].content.strip():
        return []
    for message in prompt:
        message.weighted = False
    completion[0].reasoning += as_text(cells.get("reasoning"), "the reasoning")
    if "history" not in cells:
        return prompt + completion
    return _history(cells["history"]) + prompt + completion


def _side(value: Any, role: str, what: str) -> list[Message]:
    """Text, or messages as in TRL's conversational pairs."""
    if isinstance(value, list | dict) and value and all(map(is_message, as_list(value, what))):
        return read_messages(value)
    return [Message(role, as_text(value, what))]


def _history(value: Any) -> list[Message]:
    messages = []
    for exchange in as_list(value, "the history"):
        if is_message(exchange):
            messages += read_messages(exchange)
        elif isinstance(exchange, list) and len(exchange) == 2:
            asked, answered = (as_text(side, "the history") for side in exchange)
            messages += [Message("user", asked), Message("assistant", answered)]
        else:
            raise RowError(f"the history must be a list of [prompt, answer] pairs, but holds {excerpt(exchange)}")
    return messages
