"""These requests are cheap to send and could be costly to prepare. Each is made only when it is needed."""

import io
import json
import struct
import zlib

from PIL import Image

from tests.support.protocols import fields, tool

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
COUNT = "/v1/messages/count_tokens"
RESPONSES = "/v1/responses"
HI = [{"role": "user", "content": "hi"}]


def forced(schema, **function):
    return {"messages": HI, "tools": [tool("f", schema, **function)], "tool_choice": "required"}


def formatted(schema):
    return {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


def called(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [*HI, {"role": "assistant", "tool_calls": [call]}]}


def with_ignored(text):
    return json.dumps({"messages": HI, "max_tokens": 4})[:-1] + f', "ignored": {text}}}'


def self_union():
    union = {"anyOf": [*({"$ref": "#/$defs/n"} for _ in range(12)), {"type": "string"}]}
    return fields(n={"$ref": "#/$defs/n"}) | {"$defs": {"n": union}}


def doubling(keyword):
    """Each level refers twice to the next."""
    levels = {str(n): {keyword: [{"$ref": f"#/$defs/{n + 1}"} for _ in range(2)]} for n in range(50)}
    return fields(n={"$ref": "#/$defs/0"}) | {"$defs": levels | {"50": {"type": "string"}}}


def chain(length):
    levels = {str(n): fields(next={"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return fields(n={"$ref": "#/$defs/0"}) | {"$defs": levels | {str(length): {"type": "null"}}}


def optional(count):
    return {"type": "object", "properties": {f"key{n}": {"type": "string"} for n in range(count)}}


def bounded(count):
    return fields(**{f"key{n}": {"type": "integer", "maximum": n} for n in range(count)})


def many_tools(count, **function):
    return {"messages": HI, "tools": [tool(f"f{n}", optional(2), **function) for n in range(count)]}


def doubling_rules(levels):
    rules = [f"r{n} ::= r{n + 1} r{n + 1}" for n in range(levels)]
    return "\n".join(["root ::= r0", *rules, f'r{levels} ::= "a" | "b" | ""'])


def claiming(width, height):
    """Returns a tiny PNG file whose header states this size."""
    Image.new("RGB", (48, 32)).save(saved := io.BytesIO(), "PNG")
    file = saved.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


# Each name maps to a route, a body, and what the refusal must say. None means that the request is answered.
COSTLY = {
    "a union of itself, forced": (CHAT, lambda: forced(self_union()), None),
    "a union of itself, strict": (CHAT, lambda: forced(self_union(), strict=True), None),
    "a union of itself, as a format": (CHAT, lambda: formatted(self_union()), None),
    "doubling unions": (CHAT, lambda: forced(doubling("anyOf")), None),
    "doubling intersections": (CHAT, lambda: forced(doubling("allOf"), strict=True), "cannot be enforced"),
    "a long chain of references": (CHAT, lambda: formatted(chain(20_000)), "enforce"),
    "600 optional properties, forced": (CHAT, lambda: forced(optional(600)), None),
    "600 optional properties, as a format": (CHAT, lambda: formatted(optional(600)), None),
    "20,000 optional properties": (CHAT, lambda: formatted(optional(20_000)), "enforce"),
    "5,000 different bounds": (CHAT, lambda: formatted(bounded(5000)), "too large to enforce"),
    "a huge enum": (CHAT, lambda: formatted({"enum": [f"v{n}" for n in range(500_000)]}), "enforce"),
    "a huge repeat": (CHAT, lambda: formatted({"type": "array", "minItems": 10**9}), None),
    "repeats of repeats": (CHAT, lambda: said("a") | {"guided_regex": "((a{999}){999}){999}"}, "enforce"),
    "a regex of many states": (CHAT, lambda: said("a") | {"guided_regex": "(.*a.{200}){50}"}, None),
    "deep brackets in a grammar": (
        CHAT,
        lambda: said("a") | {"grammar": "root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000},
        "grammar",
    ),
    "doubling rules": (CHAT, lambda: said("a") | {"grammar": doubling_rules(60)}, "grammar"),
    "many choices": (CHAT, lambda: said("a") | {"guided_choice": list(map(str, range(500_000)))}, "enforce"),
    "counting short tokens": (COUNT, lambda: said("a1" * 8_000_000), "8,388,608 characters"),
    "counting fewer of them": (COUNT, lambda: said("a1" * 1_000_000), None),
    "counting one word": (COUNT, lambda: said("a" * 2_000_000), None),
    "short tokens in a chat": (CHAT, lambda: said("a1" * 4_000_000), "too long"),
    "short tokens in a prompt": (TEXT, lambda: {"prompt": "a1" * 8_000_000}, "too long"),
    "short tokens in 16 prompts": (TEXT, lambda: {"prompt": ["a1" * 500_000] * 16}, "too long"),
    "special tokens": (CHAT, lambda: said("<|im_end|>" * 800_000), "too long"),
    "empty lists": (CHAT, lambda: with_ignored("[" + "[]," * 5_500_000 + "0]"), "250,000 arrays and objects"),
    "zeros": (CHAT, lambda: with_ignored("[" + "0," * 8_000_000 + "0]"), "1,200,000 keys and values"),
    "brackets in a string": (CHAT, lambda: with_ignored('"' + '[],\\"' * 3_000_000 + '"'), None),
    "a long number": (CHAT, lambda: with_ignored("1" * 16_000_000), "400 digits"),
    "empty lists in arguments": (CHAT, lambda: called("[" + "[]," * 5_000_000 + "0]"), "arrays and objects"),
    "Python in arguments": (CHAT, lambda: called("(" + "1+" * 4_000_000 + "1)"), "too long"),
    "many messages": (CHAT, lambda: {"messages": HI * 200_000}, "50,000 messages"),
    "many system messages": (
        CHAT,
        lambda: {"messages": [{"role": "system", "content": "a" * 150}] * 49_000},
        "too long",
    ),
    "many parts": (CHAT, lambda: said([{"type": "text", "text": "a" * 40}] * 200_000), "too long"),
    "many hints": (CHAT, lambda: said([{"text": "a", "cache_control": {}}] * 5000), None),
    "many items": (RESPONSES, lambda: {"input": [{"type": "additional_tools"}] * 200_000 + HI}, None),
    "many tools": (CHAT, lambda: many_tools(6000), "5,000 tools"),
    "many strict tools": (CHAT, lambda: many_tools(1000, strict=True), None),
    "many wrong stop strings": (CHAT, lambda: said("a") | {"stop": [0] * 1_000_000}, "65,536 entries"),
}


def encoded(name):
    body = COSTLY[name][1]()
    return body if isinstance(body, str) else json.dumps(body | {"max_tokens": 4})
