"""Reads an optimizer's options from text, as trainers take them on a command line or in YAML."""

from __future__ import annotations

import ast
import re
from typing import Any

_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "false": False,
    "no": False,
    "off": False,
    "none": None,
}


def parse(text: str, argument: str) -> dict[str, Any]:
    """Parse `name=value` pairs that are separated by commas. `argument` names the text in errors.

    A value is a Python literal, one of `_WORDS` in any case, or else a string that needs no quotes,
    such as `split` or `torch.bfloat16`.
    """
    options: dict[str, Any] = {}
    # Python would not parse the word 8bit, because it starts with a digit.
    source = re.sub(r"=\s*8bit\b", "='8bit'", text)
    try:
        call = ast.parse(f"dict({source}\n)", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise ValueError("expected name=value")
        for name, value in ((keyword.arg, keyword.value) for keyword in call.keywords):
            if name is None or name in options:
                raise ValueError("expected each name once")
            is_word, word = isinstance(value, ast.Name | ast.Attribute), ast.unparse(value)
            options[name] = _WORDS.get(word.lower(), word) if is_word else ast.literal_eval(value)
    except (SyntaxError, ValueError) as error:
        raise ValueError(
            f'{argument} must look like "eps=1e-6, amsgrad=true", not {text!r}'
        ) from error
    return options
