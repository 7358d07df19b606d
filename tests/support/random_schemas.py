"""Random JSON Schemas, in which keywords meet in ways that nobody would write on purpose."""

import random

KEYS = ("a", "b", "x1")
VALUES = [None, True, False, 0, 1, 1.0, 2.5, -3, "", "a", "abc", "1", [], [1], [1, 1], [True, 1], ["a"]]
VALUES += [{}, {"a": 1}, {"a": True}, {"b": 1}, {"a": "a", "b": 0}, {"a": {"b": 1}}, {"x1": None}]
TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")


def random_schema(depth):
    def inner():
        return random_schema(depth - 1) if depth else random.choice([{"type": "boolean"}, {"const": 1}, {}])

    def some(count):
        return [inner() for _ in range(random.randint(1, count))]

    def count():
        return random.randrange(4)

    of_objects = {
        "properties": lambda: {key: inner() for key in random.sample(KEYS, random.randint(1, 2))},
        "required": lambda: random.sample(KEYS, random.randint(1, 2)),
        "additionalProperties": lambda: random.choice([False, False, True, inner()]),
        "unevaluatedProperties": lambda: random.choice([False, inner()]),
        "patternProperties": lambda: {"^x[0-9]$": inner()},
        "minProperties": count,
        "maxProperties": count,
    }
    of_arrays = {"items": inner, "prefixItems": lambda: some(2), "minItems": count, "maxItems": count}
    of_arrays["uniqueItems"] = lambda: True
    of_scalars = dict.fromkeys(("minLength", "maxLength", "minimum", "maximum", "exclusiveMaximum"), count)
    of_scalars |= {"pattern": lambda: random.choice(["^a", "c$"]), "multipleOf": lambda: 2}
    of_any = {
        "type": lambda: random.choice([random.choice(TYPES), random.sample(TYPES, 2)]),
        "enum": lambda: random.sample(VALUES, 8),
        "const": lambda: random.choice(VALUES),
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), lambda: some(3)),
    }
    keywords = random.choice([of_objects, of_objects, of_arrays, of_scalars]) | of_any
    return {name: keywords[name]() for name in random.sample(list(keywords), random.randint(1, 3))}
