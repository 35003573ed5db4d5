"""Plain data as JSON, for a returned value and an expected one alike.

Importing `json` would take longer than most cases do. Control characters are left as they are.
"""

DEEPEST = 100


def encode(value: object, depth: int = 0) -> str:
    if depth > DEEPEST:
        raise TypeError(f"data nested more than {DEEPEST} deep")
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int):
        try:
            return int.__repr__(value)
        except ValueError:
            raise TypeError("an integer of more than 4,300 digits") from None
    if isinstance(value, float):
        return float.__repr__(value).replace("inf", "Infinity").replace("nan", "NaN")
    if isinstance(value, str):
        return '"' + str.replace(value, "\\", "\\\\").replace('"', '\\"') + '"'
    if isinstance(value, dict):
        pairs = []
        for key, item in value.items():
            name = encode(key if isinstance(key, str) else encode(key, depth + 1))
            pairs.append(f"{name}:{encode(item, depth + 1)}")
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, (set, frozenset)):
        ordered = {type(item) for item in value} in ({int}, {float}, {int, float}, {str})
        value = sorted(value) if ordered else sorted(value, key=encode)
    if isinstance(value, (list, tuple)):
        return "[" + ",".join([encode(item, depth + 1) for item in value]) + "]"
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), depth + 1)
    raise TypeError(f"an object of type {type(value).__name__}, which is not plain data")
