"""Rewriting a command line that was written for vLLM into the one spelling that typer parses."""

import json
import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.core import TyperCommand, TyperOption

from attnlib.cli.shared import require_extra
from attnlib.errors import InvalidInputError, UnsupportedError

HELP = "vLLM's spellings also work, such as --model NAME, --config FILE, --block-size 16 and --enforce-eager true."

_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_RENAMED = {
    "--attention-backend": "--backend",
    "--block-size": "--page-size",
    "--num-gpu-blocks-override": "--num-pages",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
}
_NEVER_VALUED = ("as_json", "chat")  # a word after one of these is the prompt, even if it is "true"
_EXTRAS = {"generate": "engine", "serve": "server"}
_MAX_CONFIG_BYTES = 2**20


class VllmCommand(TyperCommand):
    def __init__(self, *args: Any, **options: Any) -> None:
        options["rich_markup_mode"] = None  # Rich's table would cut long flags short
        super().__init__(*args, **options)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        line = _Line(self.name or "", options)
        line.read(args)
        return super().parse_args(ctx, line.rewritten())


class _Line:
    def __init__(self, command: str, options: list[TyperOption]) -> None:
        self._command = command
        self._options = {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}
        self._given: dict[str, list[str]] = {}  # for each option, the words that typer gets
        self._positional: list[str] = []
        self._more_names: list[str] = []  # words after `--served-model-name NAME`; the last may be the model
        self._model: str | None = None
        self._config: str | None = None

    def read(self, args: list[str]) -> None:
        words = deque(args)
        while words:
            word = words.popleft()
            if word == "--":
                self._positional += words
                return
            if word.startswith("-") and word != "-":
                flag, equals, value = word.partition("=")
                self._flag(flag, value if equals else None, words)
            else:
                self._positional.append(word)

    def rewritten(self) -> list[str]:
        given, positional, model = self._given, self._positional, self._model
        if self._command == "serve" and positional == [model]:
            positional = []
        if self._config is not None:
            saved = _Line(self._command, list(self._options.values()))
            saved.read(list(_config_words(self._config, self._command)))
            given = saved._given | given
            if model is None and len(positional) < (1 if self._command == "serve" or "file" in given else 2):
                model = saved._model
        if model is None and not positional and self._more_names:
            model = self._more_names.pop()
        if "api_key" in given and len(positional) + (model is not None) > 1:  # typer's message would show a key
            raise InvalidInputError("there is an argument too many; --api-key takes a single key")
        names = [f"--served-model-name={name}" for name in self._more_names]
        words = [word for each in given.values() for word in each]
        return [*words, *names, "--", *([] if model is None else [model]), *positional]

    def _flag(self, typed: str, value: str | None, rest: deque[str]) -> None:
        flag, dot, key = typed.partition(".")
        flag = flag.replace("_", "-")
        flag = _RENAMED.get(flag, flag)
        if flag == "--model":
            self._model = _value(typed, value, rest)
        elif flag == "--help":  # vLLM's takes a topic
            self._given[flag] = [flag]
        elif flag == "--config":
            self._config = _value(typed, value, rest)
        elif found := self._find(flag):
            option, on = found
            if option.is_flag:
                on = on == _boolean(typed, value, rest, option.name not in _NEVER_VALUED)
                self._given[option.name or ""] = (option.opts if on else option.secondary_opts)[:1]
            elif dot:  # one key of a JSON object
                before = _parsed((self._given.get(option.name or "") or ["{}"])[-1])
                fields = before if isinstance(before, dict) else {}
                self._set(option, json.dumps(fields | {key: _parsed(_value(typed, value, rest))}))
            elif option.name != "hf_token" or value is not None or _has_word(rest):  # alone, it means the saved login
                self._set(option, _value(typed, value, rest))
                while option.name == "served_model_name" and _has_word(rest):
                    self._more_names.append(rest.popleft())
        else:
            self._lacked(typed, flag, key, value, rest)

    def _find(self, flag: str) -> tuple[TyperOption, bool] | None:
        """The option that a flag names, and whether it turns that on. argparse also takes the start of a name."""
        for spelling, on in _spellings(flag):
            if (option := self._options.get(spelling)) and (option.is_flag or spelling == flag):
                return option, on != (spelling in option.secondary_opts)
        longer = [each for each in self._options if each.startswith(flag)]
        return self._find(longer[0]) if len(longer) == 1 and "-" in flag[2:-1] else None

    def _set(self, option: TyperOption, value: str) -> None:
        name = option.name or ""
        before = self._given.get(name, []) if option.multiple else []
        unset = value == "None" and option.default is None and name not in ("api_key", "served_model_name", "file")
        self._given[name] = [] if unset else [*before, option.opts[0], value]

    def _lacked(self, typed: str, flag: str, key: str, value: str | None, rest: deque[str]) -> None:
        """Drop a flag that asks for nothing, or refuse it."""
        require_extra(self._command, _EXTRAS[self._command])
        from attnlib.reference_engine import vllm_arguments

        table = vllm_arguments.SERVER if self._command == "serve" else vllm_arguments.ENGINE
        for spelling, on in _spellings(flag):
            name = spelling.removeprefix("--").replace("-", "_")
            switch = any(isinstance(each, bool) for each in table.get(name) or ())
            if switch or (name in table and spelling == flag):
                given = on == _boolean(typed, value, rest, True) if switch else _parsed(_value(typed, value, rest))
                vllm_arguments.check(table, name, {key: given} if key else given, typed)
                return
        self._given[typed] = [typed]  # typer refuses it by name, and suggests the nearest ones
        if re.fullmatch(r"-[^-].+", typed):
            if typed[:2] not in self._options:  # typer would name only its first letter
                raise UnsupportedError(f"{typed} is not supported")
            self._given[typed] = [typed if value is None else f"{typed}={value}"]  # as in -fprompts.txt


def _spellings(flag: str) -> Iterator[tuple[str, bool]]:
    """Each switch that a flag may stand for, and whether it would turn that on."""
    yield flag, True
    plain, on = ("--" + flag[5:], False) if flag.startswith("--no-") else (flag, True)
    yield plain, on
    for prefix, opposite in (("--enable-", "--disable-"), ("--disable-", "--enable-")):
        if plain.startswith(prefix):
            yield opposite + plain.removeprefix(prefix), not on


def _has_word(rest: deque[str]) -> bool:
    return bool(rest) and not rest[0].startswith("-")


def _value(flag: str, value: str | None, rest: deque[str]) -> str:
    if value is None and not rest:
        raise InvalidInputError(f"{flag} needs a value")
    return rest.popleft() if value is None else value


def _boolean(flag: str, value: str | None, rest: deque[str], may_follow: bool) -> bool:
    if value is None:
        # The next word may be the model instead, whatever its folder is called.
        follows = may_follow and rest and rest[0].lower() in _BOOLEANS and not os.path.isfile(f"{rest[0]}/config.json")
        value = rest.popleft() if follows else "true"
    if value.lower() not in _BOOLEANS:
        raise InvalidInputError(f"{flag} must be true or false, not {value!r}")
    return _BOOLEANS[value.lower()]


def _parsed(text: str) -> object:
    try:
        return None if text == "None" else json.loads(text)
    except (ValueError, RecursionError):
        return text


def _config_words(file: str, command: str) -> Iterator[str]:
    """The flags that a YAML file holds, as a mapping from their names."""
    require_extra(command, _EXTRAS[command])
    import yaml

    try:
        with Path(file).expanduser().open("rb") as stream:
            data = stream.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise ValueError("it is larger than 1 MiB")
        settings = yaml.safe_load(data) or {}
        if not isinstance(settings, dict) or "config" in settings:
            raise ValueError("it must map the names of other flags to their values")
        for name, value in settings.items():
            for each in value if isinstance(value, list) and "served" in str(name) else [value]:
                if each is not None:
                    yield f"--{name}={json.dumps(each) if isinstance(each, dict | list) else each}"
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise InvalidInputError(f"cannot read --config {file}: {cause}") from None
