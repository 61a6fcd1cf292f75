"""The gateway's own settings, as frozen models. The reference page and the JSON Schema are generated from them."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from chatspan.sdk import (
    Address,
    BaseUrl,
    Id,
    InboundEvent,
    Job,
    Schedule,
    Secret,
    Settings,
    SettingsError,
    hooks,
    nearest,
)
from chatspan.sdk.models import ProviderSettings

from .values import BudgetMs, Command, Folder, JobId, Location, Port, TimeOfDay, TimeZone

QueueMode = Literal["collect", "followup", "steer", "interrupt"]


class AgentSettings(Settings):
    """An agent: the built-in one with a `model`, or your own with an `entry`."""

    model: str | None = Field(default=None, description="The model's name at the provider.")
    provider: str = Field(default="default", description="The name of a `[providers.*]` table.")
    entry: str | None = Field(default=None, description='Your own agent, as "file.py:name" or "module:name".')
    fallback_model: str | None = Field(default=None, description="Called when the model fails.")
    fallback_provider: str | None = Field(default=None, description="The fallback's provider, if it is another.")
    system_prompt: str = Field(default="You are a helpful assistant.", description="The model's standing orders.")
    options: dict[str, Any] = Field(default={}, description="More keys for each model request, such as `temperature`.")
    vision: bool = Field(default=True, description="Send images to the model.")
    queue: QueueMode = Field(default="collect", description="How messages are handled while a turn runs.")
    context_tokens: int | None = Field(default=None, ge=256, description="A cap below the provider's context window.")
    timeout_seconds: float = Field(default=1800, gt=0, description="The deadline of a whole turn.")
    tools: tuple[str, ...] = Field(default=(), description="The built-in and installed tools that it may use.")
    share_workspace: bool = Field(
        default=False, description="Let every sender, not only owners, read, change and be sent its files."
    )
    approve_writes: bool = Field(
        default=True, description="Ask before an owner's turn writes or sends a file, if it holds others' words."
    )
    skills: tuple[str, ...] | None = Field(default=None, description="Its skills, by name. Unset, it has all.")
    max_steps: int = Field(default=20, ge=1, description="Rounds of tool calls in one turn.")
    tool_timeout_seconds: float = Field(default=120, gt=0, description="The deadline of a tool that sets none.")
    max_tool_result_chars: int = Field(default=32_000, ge=100, description="A longer tool result is cut.")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.model and self.entry:
            raise ValueError("has both `model` and `entry`; keep one")
        return self


class Route(Settings):
    """Sends what matches every given key to an agent. The first route that matches wins."""

    agent: str = Field(description="The name of an `[agents.*]` table.")
    account: str | None = Field(default=None, description="The name of a `[channels.*]` table.")
    chat: Id | None = Field(default=None, description="A chat, or a category or server that holds it.")
    thread: Id | None = Field(default=None, description="A thread or topic.")
    sender: Id | None = Field(default=None, description="A sender's id.")


def _known_hook(name: str) -> str:
    try:
        return hooks.find(name).name
    except SettingsError as error:
        raise ValueError(str(error)) from None


HookName = Annotated[str, AfterValidator(_known_hook)]


class HookSettings(Settings):
    """What the operator allows a plugin's handlers."""

    timeout_ms: BudgetMs | None = Field(default=None, description="The budget of all its handlers.")
    timeouts: dict[HookName, BudgetMs] = Field(default={}, description="Budgets by hook; they beat `timeout_ms`.")
    allow_conversation_access: bool = Field(default=False, description="Allow the hooks that see the conversation.")
    allow_prompt_injection: bool = Field(default=True, description="Allow it to add to prompts.")


class PluginSettings(Settings):
    """A plugin to load."""

    path: Path | None = Field(default=None, description="Its file. Without it, the installed entry point of this name.")
    enabled: bool = Field(default=True, description="Whether it is loaded.")
    source: str | None = Field(
        default=None, description="Where `chatspan plugins install` got it, and `update` gets it again."
    )
    config: dict[str, Any] = Field(default={}, description="The plugin's own settings.")
    hooks: HookSettings = Field(default_factory=HookSettings, description="Budgets and permissions.")


class SessionSettings(Settings):
    """When a conversation starts afresh, and who shares one."""

    idle_minutes: float | None = Field(default=None, gt=0, description="End a session after this long a silence.")
    daily_at: TimeOfDay | None = Field(default=None, description='End sessions each day at this time, such as "04:00".')
    timezone: TimeZone = Field(default="UTC", description="The time zone of `daily_at`.")
    links: dict[str, tuple[str, ...]] = Field(
        default={}, description='People whose direct chats share a session: name = ["telegram:42", "discord:77"].'
    )

    @cached_property
    def linked(self) -> dict[str, str]:
        """The name of each member's link, by "account:sender"."""
        return {member: name for name, members in self.links.items() for member in members}


class VoiceSettings(Settings):
    """Speech in and out, through a provider's audio endpoints."""

    provider: str = Field(default="default", description="The name of a `[providers.*]` table.")
    transcribe_model: str | None = Field(default=None, description="Transcribes voice messages.")
    speech_model: str | None = Field(default=None, description="Speaks a reply's `spoken_text`.")
    voice: str = Field(default="alloy", description="The voice's name at the provider.")
    speak_replies: Literal["never", "to_voice", "always"] = Field(
        default="to_voice", description="When the agent's text replies are spoken as well as written."
    )


class SecuritySettings(Settings):
    """Who approves, and which files may leave."""

    approvers: tuple[str, ...] = Field(
        default=(), description='Who decides approvals, as "account:sender id". Without it, the owners.'
    )
    ask_in_groups: bool = Field(
        default=False, description="Show an approval's whole question in the group where a member made the call."
    )
    media_dirs: tuple[Folder, ...] = Field(default=(), description="Folders whose files a reply may attach by path.")
    install_policy: Command | None = Field(
        default=None, description="A program that allows or blocks each install, or a list with its arguments."
    )
    install_policy_seconds: float = Field(default=30, gt=0, description="How long it may take to answer.")
    install_max_mb: float = Field(
        default=500, gt=0, description="The most that one plugin, dependency or skill may unpack to."
    )


class LimitSettings(Settings, allow_inf_nan=False):
    """Bounds on work and on what is kept."""

    concurrent_turns: int = Field(default=2000, ge=1, description="Turns that run at once; the rest wait in line.")
    session_backlog: int = Field(default=500, ge=1, description="Unanswered messages in a session; more are refused.")
    open_events: int = Field(
        default=20_000, ge=1, description="Unfinished events and replies of one account; past it, its receiving waits."
    )
    chat_outbox: int = Field(default=500, ge=1, description="Undelivered replies to a chat; past it, its senders wait.")
    cached_sessions: int = Field(default=5000, ge=1, description="Idle sessions kept in memory.")
    cached_history_mb: float = Field(default=8, gt=0, description="Their history, in all.")
    max_age_hours: float = Field(default=48, gt=0, description="Older messages and replies become dead letters.")
    retention_days: float = Field(default=7, gt=0, description="How long tombstones, traces and receipts are kept.")
    dead_letter_days: float = Field(
        default=90, gt=0, description="How long dead letters, buttons and approvals are kept."
    )
    ended_history_days: float | None = Field(
        default=None, ge=0, description="The age at which an ended conversation's turns go. Unset, they stay."
    )
    lease_seconds: float = Field(
        default=10, ge=1, le=3600, description="On PostgreSQL, how long a silent node keeps its work."
    )
    shutdown_seconds: float = Field(default=3, ge=0, description="How long a stop waits for running turns and sends.")


class Destination(Settings):
    """A chat to deliver to."""

    account: str = Field(description="The name of a `[channels.*]` table.")
    chat: Id = Field(description="The chat's id, which /whoami tells.")
    thread: Id | None = Field(default=None, description="A thread or topic.")

    def address(self) -> Address:
        return Address(self.account, self.chat, self.thread)


class JobSettings(Settings):
    """A job: one of `cron`, `every_seconds` and `at`, and one of `prompt` and `message`."""

    cron: str | None = Field(default=None, description='A cron expression, such as "0 9 * * mon-fri".')
    every_seconds: float | None = Field(default=None, description="An interval.")
    at: Annotated[str, BeforeValidator(str)] | None = Field(
        default=None, description='One time, such as "2030-05-01T09:00".'
    )
    timezone: TimeZone | None = Field(default=None, description="Its time zone, if not `cron.timezone`.")
    prompt: str | None = Field(default=None, description="Run the agent on this.")
    message: str | None = Field(default=None, description="Send this as it is.")
    to: Destination | None = Field(default=None, description="Where it delivers.")
    agent: str = Field(default="default", description="The name of an `[agents.*]` table.")
    as_owner: bool = Field(default=False, description="Offer the tools that are for owners only.")
    enabled: bool = Field(default=True, description="Whether it runs.")

    def job(self, id: str, timezone: str) -> Job:
        zone = self.timezone or timezone
        to = self.to.address() if self.to else None
        schedule = Schedule(cron=self.cron, every_seconds=self.every_seconds, at=self.at, timezone=zone)
        job = Job(id=id, name=id, schedule=schedule, prompt=self.prompt, message=self.message, to=to)
        return job.replace(agent_id=self.agent, enabled=self.enabled)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        self.job("job", "UTC").check()
        return self


class CronSettings(Settings):
    """Scheduled jobs."""

    timezone: TimeZone = Field(default="UTC", description="The zone of jobs and heartbeats that name none.")
    jobs_per_sender: int = Field(default=20, ge=0, description="The jobs that one person may make in chats.")
    silence_on_trailing_marker: bool = Field(
        default=False, description="Send nothing of a scheduled or background answer that merely ends in `NO_REPLY`."
    )
    jobs: dict[JobId, JobSettings] = Field(default={}, description="Jobs, by id.")


class HeartbeatSettings(Settings):
    """An agent's periodic look at whether there is anything to say."""

    every_minutes: float = Field(default=30, ge=1 / 60, le=525_600, description="The interval.")
    prompt: str = Field(
        default="This is a periodic check. Is there anything that needs attention?",
        min_length=1,
        description="What the agent is asked. How to stay silent is added.",
    )
    to: Destination | None = Field(default=None, description="Where it speaks. Without it, it only uses tools.")
    active_hours: tuple[TimeOfDay, TimeOfDay] | None = Field(
        default=None, description='It runs only between these times, such as ["08:00", "22:00"].'
    )
    timezone: TimeZone | None = Field(default=None, description="Their time zone, if not `cron.timezone`.")
    as_owner: bool = Field(default=False, description="Offer the tools that are for owners only.")


class SubagentSettings(Settings):
    """Limits on child sessions."""

    max_depth: int = Field(default=2, ge=0, le=10, description="Levels of children below a chat.")
    max_running: int = Field(default=5, ge=1, description="Children at once, for one person in one session.")
    timeout_seconds: float = Field(default=900, gt=0, description="The longest that a child may run.")
    agents: tuple[str, ...] = Field(default=(), description="Other agents that the tool may choose.")
    models: tuple[str, ...] = Field(default=(), description="Other models that the tool may choose.")


class HttpSettings(Settings):
    """The server for adapters' routes. It listens only if this table is set or an adapter mounts a route."""

    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: Port = Field(default=8080, description="The port.")


class AdminSettings(Settings):
    """The control page, the JSON API and the health endpoints. Nothing listens unless this table is set."""

    token: Secret = Field(description="What signs in and authorizes the API: 16 characters or more.")
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: Port = Field(default=8081, description="The port.")

    @model_validator(mode="after")
    def _hard_to_guess(self) -> Self:
        if len(self.token.get_secret_value()) < 16:
            raise ValueError("its token needs 16 characters or more; `openssl rand -hex 24` makes one")
        return self


class TelemetrySettings(Settings):
    """Metrics and spans. They need the extra `chatspan[telemetry]`."""

    metrics: bool = Field(default=False, description="Serve Prometheus metrics at `/metrics` of `[admin]`.")
    otlp_url: BaseUrl | None = Field(
        default=None, description="Send spans to this OpenTelemetry collector, as OTLP over HTTP."
    )
    otlp_headers: dict[str, Secret] = Field(default={}, description="Headers for the collector.")


class Config(Settings):
    """The whole of `chatspan.toml`."""

    store: Location = Field(
        default="chatspan.db", description='A SQLite file, or "postgresql://..." for several nodes.'
    )
    workspace: Folder = Field(
        default=Path("workspace"), description="The folder that the file tools and `exec` work in."
    )
    skills: Folder = Field(default=Path("skills"), description="The folder that holds a folder for each skill.")
    providers: dict[str, ProviderSettings] = Field(default={}, description="Model servers, by name.")
    agents: dict[str, AgentSettings] = Field(
        default={}, description='Agents, by name. "default" answers unrouted chats.'
    )
    routes: tuple[Route, ...] = Field(default=(), description="Which agent answers where.")
    channels: dict[str, dict[str, Any]] = Field(
        default={}, description="Accounts, by id. `type` names the adapter if the id does not; `path` names its file."
    )
    plugins: dict[str, PluginSettings] = Field(default={}, description="Plugins, by id, in load order.")
    sessions: SessionSettings = Field(default_factory=SessionSettings, description="Expiry and identity links.")
    cron: CronSettings = Field(default_factory=CronSettings, description="Scheduled jobs.")
    heartbeat: dict[str, HeartbeatSettings] = Field(default={}, description="Heartbeats, by agent.")
    subagents: SubagentSettings = Field(default_factory=SubagentSettings, description="Child sessions.")
    voice: VoiceSettings = Field(default_factory=VoiceSettings, description="Speech.")
    security: SecuritySettings = Field(default_factory=SecuritySettings, description="Approvers and files.")
    limits: LimitSettings = Field(default_factory=LimitSettings, description="Bounds.")
    http: HttpSettings | None = Field(default=None, description="The server for webhooks.")
    admin: AdminSettings | None = Field(default=None, description="The control page and the JSON API.")
    telemetry: TelemetrySettings = Field(default_factory=TelemetrySettings, description="Metrics and spans.")

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        if self.telemetry.metrics and not self.admin:
            raise ValueError("telemetry.metrics: the admin server serves them; add [admin] with a `token`.")
        for key, name, table in self._references():
            known = self.providers if table == "providers" else {"default", *self.agents}
            if name not in known:
                raise ValueError(f"{key}: there is no [{table}.{name}]; add it. {nearest(name, known)}")
        return self

    def agent_for(self, account_id: str, event: InboundEvent) -> str:
        for route in self.routes:
            if (
                route.account in (None, account_id)
                and route.chat in (None, event.chat.id, *event.chat.parent_ids)
                and route.thread in (None, event.thread_id)
                and route.sender in (None, event.sender.id)
            ):
                return route.agent
        return "default"

    def for_one_turn(self, agent: str | None) -> "Config":
        """Without the accounts and all that names one, and with everything routed to this agent."""
        if agent and agent not in ("default", *self.agents):
            raise SettingsError(f"There is no [agents.{agent}]. {nearest(agent, self.agents)}")
        changes = {
            "channels": {},
            "routes": (Route(agent=agent or "default"),),
            "sessions": SessionSettings(),
            "cron": CronSettings(),
            "heartbeat": {},
            "security": self.security.model_copy(update={"approvers": ()}),
        }
        return self.model_copy(update=changes)

    def _references(self) -> Iterator[tuple[str, str, str]]:
        """Each key that names a provider or an agent, with that name and the table that must hold it."""
        for name, agent in self.agents.items():
            if agent.model:
                yield f"agents.{name}.provider", agent.provider, "providers"
            if agent.fallback_provider:
                yield f"agents.{name}.fallback_provider", agent.fallback_provider, "providers"
        for index, route in enumerate(self.routes):
            yield f"routes.{index}.agent", route.agent, "agents"
        yield from ((f"cron.jobs.{id}.agent", job.agent, "agents") for id, job in self.cron.jobs.items())
        yield from ((f"heartbeat.{name}", name, "agents") for name in self.heartbeat)
        yield from (("subagents.agents", name, "agents") for name in self.subagents.agents)
        if self.voice.transcribe_model or self.voice.speech_model:
            yield "voice.provider", self.voice.provider, "providers"
