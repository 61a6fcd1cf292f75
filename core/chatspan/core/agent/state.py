"""What the steps of one run share: who asks, what they may see, and what the run has produced so far."""

from collections.abc import Sequence

from chatspan.core.accounts.account import Account
from chatspan.core.base.outcomes import STOPPED, Outcome
from chatspan.core.outbound.preview import Preview
from chatspan.core.plugins.runner import Verdict
from chatspan.core.store.journal import Journal
from chatspan.sdk import Attachment, InboundEvent, Message, ToolSpec

from .agents import Agents
from .history.visibility import Viewer, is_summary
from .models.calls import ModelCalls
from .ports import Item, RunSession
from .prompt import OwnMessage, Piece, Prompt, authors_in


class RunState:
    preview: Preview | None = None
    attachments: tuple[Attachment, ...] = ()
    tools: Sequence[ToolSpec] | None = None
    """Those that the guards have left it. It is unset until they have passed the prompt."""
    last_words: str | None = None
    """The text of the built-in agent's last step. The reply may open with more."""
    history_limit: int | None = None
    """The tokens of history that this run is given, when a summary was needed and has failed."""
    steered: tuple[str, ...] = ()
    """The messages that have joined the turn since it began, as they were before the guards."""
    is_answering = False

    def __init__(
        self,
        session: RunSession,
        item: Item,
        journal: Journal,
        agents: Agents,
        model: ModelCalls,
        account: Account | None,
    ) -> None:
        self.session = session
        self.item = item
        self.items = [item]
        """All the rows that it answers. The first gives it its id and its journal."""
        self.journal = journal
        self.scope = item.scope
        self.ctx = item.ctx
        self.agents = agents
        self.agent = agents.get(item.ctx.agent_id)
        self.mode = self.agent.settings.queue
        self.model = model
        self.account = account
        """The account that its context names, if that is still configured."""
        self.prompt = Prompt([])
        self.verdicts: dict[OwnMessage | Piece, Verdict] = {}
        """The pieces of the prompt that the guards have blocked."""
        self.system_prompt = self.agent.settings.system_prompt
        self.added: list[Message] = []
        """What this turn adds to the history, but for the reply."""
        self.stopped: Outcome | None = STOPPED if item.stopped else None
        """Why it was ended early."""

    def may_join(self, item: Item) -> bool:
        """It is plain talk from this turn's sender, to the same place and agent."""
        mine = self.ctx
        theirs = item.ctx
        return (
            isinstance(item.body, InboundEvent)
            and isinstance(self.item.body, InboundEvent)
            and not item.body.content.lstrip().startswith("/")
            and item.stopped == self.item.stopped
            and (mine.sender_id, mine.address, mine.agent_id) == (theirs.sender_id, theirs.address, theirs.agent_id)
        )

    def join(self, item: Item) -> None:
        self.items.append(item)

    def journal_members(self) -> None:
        """Call it before a step is journalled. A rerun must answer the same messages as the steps that it finds."""
        members = [item.id for item in self.items]
        if self.journal.get("members", list[int]) != members:
            self.journal.put("members", members)

    def viewer(self) -> Viewer:
        """This turn's rights, which decide what it sees of the history."""
        ctx = self.ctx
        chat = ctx.chat or (ctx.requester.chat if ctx.requester else None)
        person = ctx.on_behalf_of
        offered = self.agent.toolbox.offered(ctx)
        names = offered.keys() if self.tools is None else offered.keys() & {spec.name for spec in self.tools}
        return Viewer(
            person_id=person.id if person else None,
            is_owner=ctx.is_owner,
            in_shared_chat=chat is not None and chat.kind != "direct",
            tools=names,
            personal_tools=[name for name, tool in offered.items() if tool.personal],
        )

    def visible_history(self) -> tuple[Message, ...]:
        return self.session.history.visible_to(self.viewer, self.history_limit)

    def has_heard_others(self) -> bool:
        """The turn holds words of someone who is no owner, so the model may be following them and not the asker."""
        if self.ctx.requester and self.ctx.requester.heard_others:
            return True
        viewer = self.viewer()
        history = self.visible_history()
        rendered = self.prompt.render()
        # A summary and a plugin's context do not say whose words they were made from.
        if viewer.in_shared_chat and (rendered.before or rendered.after or any(map(is_summary, history))):
            return True
        trusted = {viewer.person_id}
        if self.account:
            trusted |= {self.account.bot_id, *self.account.access.owners}
        prompts = [rendered.body, *self.steered, *(each.content for each in history if each.role == "user")]
        return any(author is None or author not in trusted for text in prompts for author in authors_in(text))
