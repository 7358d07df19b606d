"""Tools that Anthropic's clients name by type alone. Claude knows them; other models need a schema."""

import re

from warmstate.frontend.messages import Json

_TEXT: Json = {"type": "string"}
_NUMBER: Json = {"type": "integer"}
_PAIR: Json = {"type": "array", "items": _NUMBER, "minItems": 2, "maxItems": 2}
_FILE_FIELDS = {
    **dict.fromkeys(("path", "file_text", "old_str", "new_str"), _TEXT),
    "insert_line": _NUMBER,
    "view_range": _PAIR,
}
_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
_FILE_USAGE = (
    "view shows the file or folder at path, or the lines in view_range. create writes file_text to it. "
    "str_replace replaces the one occurrence of old_str with new_str. insert adds {} after line insert_line."
)
_ACTIONS = ["screenshot", "key", "type", "mouse_move", "cursor_position", "left_click", "left_click_drag"]
_ACTIONS += ["right_click", "middle_click", "double_click"]
_LATER_ACTIONS = ["triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key", "wait"]


def client_tool(kind: str) -> tuple[str, Json] | None:
    """The description and schema for a type such as `bash_20250124`."""
    versioned = re.fullmatch(r"([a-z_]+)_([0-9]{8})", kind)
    family, version = versioned.groups() if versioned else ("", "")
    if family == "bash":
        usage = "Runs a command in a bash shell that keeps its state. restart starts a new shell instead."
        return usage, _object({"command": _TEXT, "restart": {"type": "boolean"}})
    if family == "text_editor":
        commands = [*_FILE_COMMANDS, "undo_edit"] if version < "20250429" else _FILE_COMMANDS
        inserted = "new_str" if version < "20250728" else "insert_text"
        fields = {"command": {"enum": commands}, **_FILE_FIELDS, inserted: _TEXT}
        return f"Views and edits files. {_FILE_USAGE.format(inserted)}", _object(fields, "command", "path")
    if family == "memory":
        usage = f"Keeps notes in files under /memories. {_FILE_USAGE.format('insert_text')}"
        fields = {"command": {"enum": [*_FILE_COMMANDS, "delete", "rename"]}, **_FILE_FIELDS}
        fields |= dict.fromkeys(("insert_text", "old_path", "new_path"), _TEXT)
        return f"{usage} delete removes path. rename moves old_path to new_path.", _object(fields, "command")
    if family == "computer":
        fields = {"action": {"enum": _ACTIONS}, "coordinate": _PAIR, "text": _TEXT}
        if version >= "20250124":
            fields["action"] = {"enum": _ACTIONS + _LATER_ACTIONS}
            fields["scroll_direction"] = {"enum": ["up", "down", "left", "right"]}
            fields |= {"start_coordinate": _PAIR, "scroll_amount": _NUMBER, "duration": {"type": "number"}}
        return "Works the mouse and keyboard. A coordinate is [x, y] in pixels.", _object(fields, "action")
    if family == "wait":
        return "Waits until a running tool call has its result.", _object({"timeout_seconds": _NUMBER})
    return None


def _object(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}
