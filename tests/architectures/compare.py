"""Decides what becomes of one model type."""

import copy
import inspect
import itertools
from unittest import mock

import torch
import transformers
from torch_support import kernel_calls

from fastattn.transformers import FastattnCache, _tables
from fastattn.transformers._names import is_from_library
from fastattn.transformers.adapters import adapt

from . import inputs as guess
from . import tables
from .shrink import build, check_size, model_class, small_config

AGREES, REFUSED, UNBUILT, NO_ATTENTION = "agrees", "refused", "not buildable", "has no attention"
DIFFERS, BREAKS, BYPASSED = "DIFFERS", "BREAKS", "BYPASSES THE KERNEL"
FAILURES = (DIFFERS, BREAKS, BYPASSED)
TOLERANCE = 1e-3  # of the largest value, after every layer's rounding
GENERATION = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
GENERATION |= {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}


class Verdict(Exception):
    """Ends a comparison, with its outcome and a line of detail."""


def verdict(model_type, learns=False):
    """Return the outcome, a line of detail, and the entries that the type needs in our tables.

    The type runs without those tables. A missing entry is a failure, unless the sweep `learns`.
    """
    shipped, found = tables.shipped(), {"CANNOT_PACK": [], "NOT_CAUSAL": [], "OWN_ATTENTION": []}
    with torch.no_grad(), mock.patch.multiple(_tables, **found), _noting_wrong_flags():
        try:
            outcome, detail = _compare(*_eager_model(model_type))
        except Verdict as ending:
            outcome, detail = ending.args
    entries = sorted({(table, name) for table, names in found.items() for name in names})
    missing = [] if learns else [entry for entry in entries if entry not in shipped]
    if outcome == BYPASSED and found["OWN_ATTENTION"] and not missing:
        outcome = REFUSED
    elif missing and outcome not in FAILURES:
        outcome, detail = DIFFERS, f"the tables lack {missing}"
    return outcome, detail, entries


def _noting_wrong_flags():
    """In a whole model, "eager" takes no mask for full attention, whatever a layer's flag says."""
    functions = transformers.AttentionInterface._global_mapping
    original = functions["fastattn"]

    def attention(module, query, key, value, attention_mask=None, *args, **kwargs):
        flag = kwargs.get("is_causal")
        flag = getattr(module, "is_causal", False) if flag is None else flag
        is_bare = attention_mask is None and "write_index" not in kwargs
        if flag and is_bare and query.shape[-2] > 1:
            _tables.NOT_CAUSAL.append(type(module).__name__)
        return original(module, query, key, value, attention_mask, *args, **kwargs)

    return mock.patch.dict(functions, fastattn=attention)


def _line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _is_refusal(error):
    return isinstance(error, ValueError) and "attn_implementation" in str(error)


def _eager_model(model_type):
    """Return a model on "eager", its configuration, and inputs on which it runs."""
    errors = []
    for narrow in (True, False):
        try:
            kind, config = model_class(model_type), small_config(model_type, narrow)
            check_size(kind, config, "fastattn")
            eager = build(kind, config, "eager")
            for inputs in guess.candidates(eager):
                try:
                    _forward(eager, inputs)
                    return eager, config, inputs
                except Exception as error:
                    errors.append(_line(error))
            errors.append("its inputs cannot be guessed")
            _judge_by_source(eager)
        except Verdict:
            raise
        except Exception as error:
            if "fastattn" in str(error):
                raise Verdict(REFUSED if _is_refusal(error) else BREAKS, _line(error)) from error
            errors.append(_line(error))
    raise Verdict(UNBUILT, errors[0])


def _judge_by_source(model):
    """A model that cannot be run still bypasses us, if none of its layers names the interface."""
    kinds = {type(layer) for layer in model.modules()}
    names = sorted(kind.__name__ for kind in kinds if kind.__name__.endswith("Attention"))
    if names and not adapt(type(model), model):
        layers = {base for kind in kinds for base in kind.__mro__ if is_from_library(base)}
        if not any("ALL_ATTENTION_FUNCTIONS" in inspect.getsource(kind) for kind in layers):
            _tables.OWN_ATTENTION.extend(names)
            raise Verdict(BYPASSED, ", ".join(names))


def _compare(eager, config, inputs):
    try:
        ours = build(type(eager), config, "fastattn")
    except Exception as error:
        raise Verdict(REFUSED if _is_refusal(error) else BREAKS, _line(error)) from error
    checks = {"no mask": (_forward, inputs)}
    checks["padding"] = _forward, guess.padded(eager, inputs, "right")
    if eager.can_generate():
        prompt = {name: x for name, x in inputs.items() if not name.startswith("decoder_")}
        checks["generating"] = _generate, guess.padded(eager, prompt, "left") or prompt
        if not eager.config.is_encoder_decoder:
            checks["stored cache"] = _generate_stored, checks["generating"][1]
    if list(inputs) == ["input_ids"] and eager.can_generate():
        checks["generate_batch"] = _generate_batch, inputs
    done, calls = [], 0
    for name, (run, arguments) in checks.items():
        try:
            wanted = run(eager, arguments) if arguments else None
        except Exception:  # then there is nothing to compare with
            continue
        if wanted:
            try:
                calls += _check(name, run, ours, arguments, wanted)
            except Verdict as ending:
                if (name, ending.args[0]) != ("generate_batch", REFUSED):
                    raise
                name += " refused"  # which says nothing against the model's other uses
            done.append(name)
    if not calls:
        names = {type(layer).__name__ for layer in ours.modules()}
        if not (layers := _attention_layers(ours, inputs)):
            return NO_ATTENTION, ""
        _tables.OWN_ATTENTION.extend(name for name in names if name.endswith("Attention"))
        return BYPASSED, ", ".join(layers)
    if "input_ids" in inputs:
        done += _check_packing(eager, ours, inputs)
    return AGREES, f"{', '.join(done)} ({', '.join(inputs)})"


def _check(name, run, ours, arguments, wanted):
    """Return the number of calls to the kernel."""
    try:
        with kernel_calls() as calls:
            given = run(ours, arguments)
    except Exception as error:
        outcome = REFUSED if _is_refusal(error) else BREAKS
        raise Verdict(outcome, f"{name}: {_line(error)}") from error
    if [x.shape for x in given] != [x.shape for x in wanted]:
        raise Verdict(DIFFERS, f"{name}: other shapes")
    for mine, theirs in zip(given, wanted, strict=True):
        finite = theirs.abs() < 1e30
        if finite.any():
            gap = (mine - theirs)[finite].abs().max() / theirs[finite].abs().max().clamp(min=1e-2)
            if not gap <= TOLERANCE:
                raise Verdict(DIFFERS, f"{name}: by {gap:.1e} of the largest value")
    return len(calls)


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value] if value.is_floating_point() else []
    # Some models return weights unasked, which only "eager" has.
    parts = (
        [x for name, x in value.items() if not name.endswith("attentions")]
        if isinstance(value, dict)
        else value
    )
    return (
        [x for part in parts for x in _tensors(part)]
        if isinstance(value, dict | tuple | list)
        else []
    )


def _forward(model, inputs):
    torch.manual_seed(2)
    found = _tensors(model(**inputs))
    if not found or not found[0].isfinite().any():
        raise ArithmeticError("it gives no finite result")
    return found


def _generate(model, inputs):
    torch.manual_seed(2)
    out = model.generate(**inputs, **GENERATION)
    return [out.sequences.float(), *_tensors(out.get("logits"))]


def _generate_stored(model, inputs):
    """float64 takes the road of the integer types, and rounds nothing."""
    cache = FastattnCache(model.config, dtype="float64")
    if model.config._attn_implementation == "eager":
        cache = transformers.DynamicCache(config=model.config)
    return _generate(model, inputs | {"cache": cache})


def _generate_batch(model, inputs):
    """Return the new tokens, or for "eager" None if they are not those of its `generate`."""
    prompts = [inputs["input_ids"][0].tolist(), inputs["input_ids"][1, :5].tolist()]
    settings = transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1, pad_token_id=0)
    sizes = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=32, max_batch_tokens=8)
    # One that fails leaves its model on another implementation.
    results = (
        copy.deepcopy(model).generate_batch(prompts, settings, sizes, progress_bar=False).values()
    )
    if errors := [x.error for x in results if x.error]:
        raise ValueError(errors[0])
    by_prompt = {tuple(x.prompt_ids): x.generated_tokens for x in results}
    tokens = [by_prompt[tuple(prompt)] for prompt in prompts]
    if model.config._attn_implementation == "eager":
        alone = [model.generate(torch.tensor([x]), settings)[0, len(x) :].tolist() for x in prompts]
        if tokens != alone:
            return None
    return [torch.tensor(tokens).float()]


def _check_packing(eager, ours, inputs):
    """Compare the whole model on packed documents with "eager" on each alone."""
    ids = inputs["input_ids"][:1]
    ids = ids[ids < guess.FIRST_SPECIAL][None]  # the text, without the places of images
    names = [name for name in ("input_ids", "decoder_input_ids") if name in inputs]
    lengths = [3, ids.shape[1] - 3]
    try:
        alone = [_forward(eager, dict.fromkeys(names, x))[0] for x in ids.split(lengths, dim=1)]
    except Exception:  # it needs more than text
        return []
    if [x.shape[:2] for x in alone] != [(1, n) for n in lengths]:
        return []  # it has no result for each token
    bounds = torch.tensor([0, *itertools.accumulate(lengths)])
    packed = dict.fromkeys(names, ids) | {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    positions = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    # A model of two stacks may hand the positions to both, or to neither.
    for extra in ({}, positions) if len(names) == 1 else ({},):
        try:
            wanted = [torch.cat(alone, dim=1)]
            _check("packing", lambda *x: _forward(*x)[:1], ours, packed | extra, wanted)
        except Verdict as ending:
            if "cannot take packed documents" in ending.args[1]:
                return ["packing refused"]
            _tables.CANNOT_PACK.append(ours.config.model_type)
            return [f"packing refused by the table [{ending.args[1]}]"]
    return ["packing"]


def _attention_layers(model, inputs):
    """Return the names of the classes of attention that run."""
    ran = set()
    for layer in model.modules():
        if "Attention" in type(layer).__name__:
            layer.register_forward_pre_hook(lambda layer, _: ran.add(type(layer).__name__))
    _forward(model, inputs)
    return sorted(ran)
