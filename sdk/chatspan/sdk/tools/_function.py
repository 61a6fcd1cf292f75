"""A tool made from a typed function."""

import inspect
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Annotated, Any, get_type_hints

import msgspec
import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from .._context import Context
from .._conversation import ToolKind, ToolResult, ToolSpec
from .._errors import SettingsError
from ._threads import ThreadLimiter
from ._tool import Tool, ToolError


class _Untitled(GenerateJsonSchema):
    """A title only repeats the name, and costs tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FunctionTool(Tool):
    """The function's signature is the schema, and its docstring is the description.

    A parameter named `ctx`, or typed `Context`, is given the context. A plain function runs in a thread.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        kind: ToolKind = "plugin",
        owner_only: bool = False,
        roles: Iterable[str] = (),
        agents: Iterable[str] = (),
        timeout_seconds: float | None = None,
    ) -> None:
        name = name or function.__name__
        if description is None:
            description = inspect.getdoc(function) or ""
        self.owner_only = owner_only
        self.roles = tuple(roles)
        self.agents = tuple(agents)
        self.timeout_seconds = timeout_seconds
        self._function = function
        self._context_names: list[str] = []
        try:
            self._model = self._parameters_model()
            schema = self._model.model_json_schema(schema_generator=_Untitled)
        except (TypeError, NameError, ValueError, pydantic.PydanticUserError) as error:
            problem = str(error).splitlines()[0].split(". Set `arbitrary")[0]
            raise SettingsError(
                f'tool "{name}": {problem}. Give it named parameters whose types JSON can carry.'
            ) from None
        self.personal = bool(self._context_names)  # it is told who asks
        schema.pop("title", None)
        self.spec = ToolSpec(name, description, schema, kind)

    def check(self, params: dict[str, Any]) -> dict[str, Any]:
        """Known keys of the right types. Checking twice changes nothing."""
        try:
            checked: dict[str, Any] = msgspec.json.decode(_to_json(params))
        except (TypeError, ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ToolError(f"The parameters are not JSON: {error}") from None
        values = self._validate(checked)
        dumped = values.model_dump(mode="json", by_alias=True, exclude_unset=True)
        # Hooks must judge the values that run ("5" runs as 5), unless writing them out would change them.
        try:
            return dumped if self._validate(dumped) == values else checked
        except ToolError:
            return checked

    async def run(self, params: dict[str, Any], ctx: Context) -> ToolResult:
        call = partial(self._function, **self.arguments(params, ctx))
        if inspect.iscoroutinefunction(self._function):
            return as_result(await call())
        value = await self._threads.run(call)
        return as_result(await value if inspect.isawaitable(value) else value)

    def arguments(self, params: dict[str, Any], ctx: Context) -> dict[str, Any]:
        """The keyword arguments that the function is called with."""
        values = self._validate(params)
        named = {str(field.alias): getattr(values, key) for key, field in self._model.model_fields.items()}
        return named | dict.fromkeys(self._context_names, ctx.replace(plugin_id=self.plugin_id))

    @cached_property
    def _threads(self) -> ThreadLimiter:
        return ThreadLimiter()

    def _validate(self, params: dict[str, Any]) -> pydantic.BaseModel:
        try:
            return self._model.model_validate_json(_to_json(params))
        except pydantic.ValidationError as error:
            raise wrong_parameters(error) from None

    def _parameters_model(self) -> type[pydantic.BaseModel]:
        function = self._function
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("it is a generator, but must return its result")
        hints = get_type_hints(function, include_extras=True)
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"`{parameter}` is not a named parameter")
            hint = hints.get(name, Any)
            if name == "ctx" or hint in (Context, Context | None):
                self._context_names.append(name)
                continue
            default = ... if parameter.default is parameter.empty else parameter.default
            # An alias lets a parameter have any name, also one that pydantic keeps for itself.
            fields[f"p{len(fields)}"] = (Annotated[hint, pydantic.Field(alias=name)], default)
        config = pydantic.ConfigDict(extra="forbid")
        return pydantic.create_model("Parameters", __config__=config, **fields)


def wrong_parameters(error: pydantic.ValidationError) -> ToolError:
    """The error that tells the model which parameters to mend."""
    faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:10])
    return ToolError(f"Wrong parameters. {'; '.join(faults)}")


def as_result(value: object) -> ToolResult:
    """Text stays text; anything else becomes JSON, or failing that its `str`."""
    if isinstance(value, ToolResult):
        return value
    if value is None:
        return ToolResult("Done.")
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return ToolResult(value.encode(errors="replace").decode())  # a file name may hold lone surrogates
    return ToolResult(pydantic_core.to_json(value, bytes_mode="base64", fallback=_plain).decode())


def _plain(value: object) -> object:
    return msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else str(value)


def _to_json(params: dict[str, Any]) -> bytes:
    return pydantic_core.to_json(params, inf_nan_mode="null")
