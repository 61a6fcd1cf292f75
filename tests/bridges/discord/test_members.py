"""Looking up members, opening DMs and naming threads."""

import pytest

from chatspan.sdk import Address, Chat, Membership, Part, Rejected, markdown

ADMINISTRATOR, VIEW, MANAGE_MESSAGES = 1 << 3, 1 << 10, 1 << 13
HELLO = Part(text="hello", tree=markdown.literal("hello"))


def group(id):
    return Chat(id=id, kind="group")


async def test_a_member_is_looked_up_as_they_are_now(dc, opened):
    first, second = dc.add_channel(), dc.add_channel()
    dc.join(first, 7)
    dc.set_roles(second, 8, [500])
    dc.make_admin(second, 8)
    async with opened() as channel:
        assert await channel.look_up_member(group(second), "7") == Membership()
        assert await channel.look_up_member(group(first), "8") == Membership(roles=("500",))
        assert await channel.look_up_member(group(dc.add_thread(second)), "8") == Membership(("500",), is_admin=True)
        dc.set_roles(second, 8, [])
        assert await channel.look_up_member(group(second), "8") == Membership(is_admin=True)
        dc.leave(second, 8)
        assert await channel.look_up_member(group(second), "8") is None
        dc.fail("member", 403, code=50001)
        with pytest.raises(Rejected):
            await channel.look_up_member(group(second), "7")


@pytest.mark.parametrize(
    ("granted", "overwrites", "is_admin"),
    [
        (MANAGE_MESSAGES, {}, True),
        (MANAGE_MESSAGES, {"everyone": (0, MANAGE_MESSAGES)}, False),
        (0, {"500": (MANAGE_MESSAGES, 0), "501": (0, MANAGE_MESSAGES)}, True),
        (0, {"8": (0, MANAGE_MESSAGES), "500": (MANAGE_MESSAGES, 0)}, False),
        (0, {"502": (MANAGE_MESSAGES, 0), "7": (MANAGE_MESSAGES, 0)}, False),
        (0, {"500": (VIEW, 0), "everyone": (0, VIEW)}, False),
        (MANAGE_MESSAGES, {"everyone": (0, VIEW)}, None),
        (ADMINISTRATOR, {"8": (0, VIEW)}, True),
    ],
)
async def test_roles_and_overwrites_decide_who_is_in_a_channel_and_manages_it(
    dc, opened, granted, overwrites, is_admin
):
    dc.api.guilds[dc.guild_id]["roles"].append({"id": "500", "permissions": str(granted)})
    wire = [
        {"id": id.replace("everyone", dc.guild_id), "allow": str(allow), "deny": str(deny)}
        for id, (allow, deny) in overwrites.items()
    ]
    chat = dc.add_channel(permission_overwrites=wire)
    dc.set_roles(chat, 8, [500, 501])
    async with opened() as channel:
        member = await channel.look_up_member(group(chat), "8")
    assert (member and member.is_admin) is is_admin


async def test_the_servers_owner_is_an_admin_and_a_timed_out_moderator_is_not(dc, opened):
    chat = dc.add_channel()
    dc.join(chat, 1)
    dc.make_admin(chat, 8)
    dc.api.members[dc.guild_id, "8"]["communication_disabled_until"] = "2999-01-01T00:00:00+00:00"
    async with opened() as channel:
        assert await channel.look_up_member(group(chat), "1") == Membership(is_admin=True)
        assert await channel.look_up_member(group(chat), "8") == Membership()


async def test_a_dm_is_opened_with_someone_who_has_never_written(dc, opened):
    async with opened() as channel:
        chat = await channel.open_direct_chat("8")
        await channel.send(Address("discord", chat), HELLO)
        assert await channel.look_up_member(Chat(id=chat, kind="direct"), "8") == Membership()
        assert await channel.look_up_member(Chat(id=chat, kind="direct"), "7") is None
    assert (chat, dc.texts(8)) == (dc.dm(8), ["hello"])


@pytest.mark.parametrize("titled", ["before the reply", "after the reply", "on another node", "never"])
async def test_a_thread_holds_none_of_its_message_until_it_is_given_a_title(dc, inbox, opened, receiving, titled):
    chat = dc.add_channel()
    async with receiving(auto_thread=True) as channel, opened(auto_thread=True) as other:
        thread = await dc.say("raw words", chat=chat, mention=True)
        [event] = await inbox.got(1)
        to = Address("discord", chat, thread)
        if titled == "before the reply":
            await channel.set_thread_title(to, "Checked\nwords")
            assert thread not in dc.api.channels
        if titled == "on another node":
            await other.set_thread_title(to, "Checked words")
        await channel.send(to, HELLO)
        if titled == "after the reply":
            await channel.set_thread_title(to, "Checked words")
    assert event.untitled_thread and dc.texts(thread) == ["hello"]
    assert dc.chat(thread).wire["name"] == ("Conversation" if titled == "never" else "Checked words")


async def test_a_channel_is_never_renamed_in_place_of_a_thread(dc, inbox, receiving):
    chat = dc.add_channel()
    dc.deny(chat, "threads")
    async with receiving(auto_thread=True) as channel:
        to = Address("discord", chat, await dc.say("hi", chat=chat, mention=True))
        await inbox.got(1)
        await channel.send(to, HELLO)
        await channel.set_thread_title(to, "A title")
        with pytest.raises(Rejected):
            await channel.set_thread_title(Address("discord", chat), "A title")
    assert dc.texts(chat) == ["hello"] and not dc.calls("rename")
