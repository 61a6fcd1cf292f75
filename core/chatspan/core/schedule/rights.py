"""Whose rights a job, a subagent or a background command has.

It has those of its maker, the person in whose turn it was made. They are judged again whenever a run starts, since the
maker may have left the chat or lost a role by then.
"""

from chatspan.core.accounts.account import Account, Accounts, MembershipUnknown
from chatspan.core.accounts.token_use import TokenUse
from chatspan.core.agent.agents import Agents
from chatspan.core.base.current import Current
from chatspan.core.inbound.item import InboxItem
from chatspan.core.inbound.sessions import Sessions
from chatspan.sdk import Chat, Context, Requester, Sender

LOST_ACCESS = "its maker has lost access"
OVER_ALLOWANCE = "its maker has used the day's tokens"
NOT_CHECKED = "the platform did not say whether its maker is still in the chat"
"""The run must not start now, but it may be tried again."""

FIRST_RETRY_MS = 60_000
LONGEST_RETRY_MS = 3_600_000


class Rights:
    def __init__(self, accounts: Accounts, sessions: Sessions, agents: Current[Agents], token_use: TokenUse) -> None:
        self._accounts = accounts
        self._sessions = sessions
        self._agents = agents
        self._token_use = token_use
        self.has_gateway = False
        """The schedule was opened. In a command it never is, and then nobody may start later work."""

    def need_gateway(self) -> None:
        if not self.has_gateway:
            raise ValueError("nothing can run in the background here; that needs `chatspan run`")

    def requester_of(self, ctx: Context) -> Requester:
        """The rights of this context, to hand on to a later run."""
        self.need_gateway()
        session = self._sessions.busy.get(ctx.session_key or "")
        run = session.run if session else None
        heard_others = bool(ctx.requester and ctx.requester.heard_others)
        if run and run.ctx.run_id == ctx.run_id and run.tools is not None:
            heard_others = heard_others or run.has_heard_others()
            # A hook may have taken tools from the running turn, and what it starts must not get them back.
            tools = tuple(spec.name for spec in run.tools)
        else:
            agent_id = ctx.agent_id or "default"
            agent = self._agents.value.by_id.get(agent_id)
            tools = tuple(agent.toolbox.offered(ctx.replace(agent_id=agent_id))) if agent else ()
        first = Requester(sender=ctx.sender, chat=ctx.chat, thread_id=ctx.thread_id, session_key=ctx.session_key)
        return (ctx.requester or first).replace(tools=tools, heard_others=heard_others)

    async def check(self, item: InboxItem, *, spends: bool = True, just_asked: bool = False) -> str | None:
        """Return why the run may not start, or else narrow `item.ctx` to the rights that its maker has today.

        `spends` says that it calls a model. `just_asked` says that the run which asked for it had these rights a
        moment ago, so they stand if the platform cannot be asked.
        """
        ctx = item.ctx
        if spends and ctx.agent_id not in self._agents.value.by_id:
            return f'the agent "{ctx.agent_id}" is no longer configured'
        requester = ctx.requester
        if not (requester and requester.sender and requester.chat):
            return None  # it is the operator's or a plugin's
        maker = requester.sender
        account = self._accounts.get(ctx.account_id or "")
        if account is None:
            return LOST_ACCESS

        try:
            roles = await _present_roles(account, requester.chat, maker)
        except MembershipUnknown:
            if not just_asked:
                return NOT_CHECKED
            roles = maker.roles
        if roles is None or account.access.excludes(maker.replace(roles=roles), requester.chat, requester.thread_id):
            return LOST_ACCESS

        # Any present role may admit them, but the run gains no role that they lacked when they asked.
        maker = maker.replace(roles=tuple(role for role in maker.roles if role in roles))
        item.ctx = ctx.replace(
            is_owner=maker.id in account.access.owners,
            requester=requester.replace(sender=maker),
            sender=maker if ctx.sender else None,
        )
        if spends and not item.ctx.is_owner and await self._token_use.is_spent(account, maker.id):
            return OVER_ALLOWANCE
        return None


def retry_at(now: int, failing_since: int) -> int:
    """When to try again after `NOT_CHECKED`. Waiting for as long as it has been failing doubles the pause."""
    return now + min(max(now - failing_since, FIRST_RETRY_MS), LONGEST_RETRY_MS)


async def _present_roles(account: Account, chat: Chat, maker: Sender) -> tuple[str, ...] | None:
    """`None` if they have left the chat. Where there is nobody to ask, they keep the roles last seen."""
    if chat.kind == "direct" or account.members is None:
        return maker.roles
    membership = await account.membership(chat, maker.id)
    return None if membership is None else membership.roles
