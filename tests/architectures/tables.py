"""Writes fastattn/transformers/_tables.py: what Transformers does not declare about its models."""

import ast
import inspect
import textwrap
from pathlib import Path

import transformers
from transformers import modeling_flash_attention_utils

from fastattn.transformers import _tables

MEANINGS = {
    "CANNOT_PACK": "Model types in which packed documents are not as if alone.",
    "KEYWORDS": "The keywords that some attention function of the library reads.",
    "NOT_CAUSAL": "Layers that call themselves causal, and that their model runs with no mask.",
    "OWN_ATTENTION": "Layers that bypass the AttentionInterface, though their model's flag is set.",
}
HEADER = '''"""What Transformers {} does not declare about its models.

Made by ``python -m tests.architectures --write-tables``. Do not edit.
"""
'''


def shipped():
    return {(table, name) for table in MEANINGS for name in getattr(_tables, table)}


def write(entries):
    """Write pairs of a table and a name."""
    text = HEADER.format(transformers.__version__)
    for table, meaning in MEANINGS.items():
        names = " ".join(sorted(name for owner, name in entries if owner == table))
        lines = textwrap.wrap(names, 100, break_on_hyphens=False)
        body = "".join(f"{line}\n" for line in lines)
        text += f'\n#: {meaning}\n{table} = """\n{body}""".split()  # noqa: SIM905\n'
    Path(_tables.__file__).write_text(text, encoding="utf-8")


def keywords():
    """Return the entries of KEYWORDS, from the parameters of functions and their look-ups."""
    functions = [modeling_flash_attention_utils._flash_attention_forward]
    functions += filter(
        inspect.isfunction, transformers.AttentionInterface._global_mapping.values()
    )
    sources = [inspect.getsource(function) for function in functions]
    for path in (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py"):
        definitions = path.read_text(encoding="utf-8").split("\ndef ")[1:]
        sources += [
            "def " + text.split("\n\n\n")[0]
            for text in definitions
            if "attention_forward" in text.partition("(")[0]
        ]
    nodes = (node for source in set(sources) for node in ast.walk(ast.parse(source)))
    return {("KEYWORDS", name) for node in nodes for name in _read_by(node)}


def _read_by(node):
    match node:
        case ast.arguments(args=named, kwonlyargs=others):
            return [x.arg for x in named + others]
        case (
            ast.Call(ast.Attribute(ast.Name("kwargs")), [ast.Constant(str(name)), *_])
            | ast.Subscript(ast.Name("kwargs"), ast.Constant(str(name)))
            | ast.Compare(ast.Constant(str(name)), _, [ast.Name("kwargs")])
        ):
            return [name]
    return []
