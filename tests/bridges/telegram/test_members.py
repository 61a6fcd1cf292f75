"""Looking up members, writing first, naming topics, and the rights that the bot may lack."""

import pytest

from chatspan.sdk import Address, Chat, File, Key, MarkupRejected, Membership, Part, Rejected, markdown

GROUP = Chat(id="-1002", kind="group")
HELLO = Part(text="hello", tree=markdown.literal("hello"))


async def test_a_member_is_looked_up_as_they_are_now(tg, connect):
    bridge = await connect(receive=False)
    tg.make_admin(-1001, 7)
    tg.join(-1002, 7)
    tg.make_admin(-1002, 8)
    assert await bridge.look_up_member(GROUP, "7") == Membership()
    assert await bridge.look_up_member(GROUP, "8") == Membership(is_admin=True)
    tg.leave(-1002, 8)
    assert await bridge.look_up_member(GROUP, "8") is None
    tg.fail("getChatMember", 400, description="Bad Request: member not found")
    with pytest.raises(Rejected):
        await bridge.look_up_member(GROUP, "7")


async def test_an_anonymous_admin_is_an_admin_and_someone_writing_as_a_channel_is_not(connect):
    bridge = await connect(receive=False)
    assert await bridge.look_up_member(GROUP, "-1002") == Membership(is_admin=True)
    assert await bridge.look_up_member(GROUP, "-1009") == Membership()
    with pytest.raises(Rejected):
        await bridge.open_direct_chat("-1002")


async def test_a_private_chat_takes_messages_only_once_its_user_has_started_the_bot(tg, connect):
    bridge = await connect(receive=False)
    tg.never_started(8)
    to = Address("telegram", await bridge.open_direct_chat("8"))
    with pytest.raises(Rejected, match="initiate"):
        await bridge.send(to, HELLO)
    await tg.say("/start", user=8)
    await bridge.send(to, HELLO)
    assert tg.texts(8) == ["hello"]


async def test_a_topic_is_renamed_and_the_same_title_again_is_a_success(tg, connect):
    bridge = await connect(receive=False)
    await tg.say("hi", chat=-1002, thread=5)
    for _ in range(2):
        await bridge.set_thread_title(Address("telegram", "-1002", "5"), "long\n" * 40)
    assert tg.chat(-1002).topics[5]["forum_topic_created"]["name"] == ("long " * 40)[:128]


async def test_a_refused_file_or_button_is_rejected_and_not_taken_for_bad_markup(tg, connect):
    bridge = await connect(receive=False)
    tg.deny(-1002, "files")
    to = Address("telegram", "-1002")
    photo = File(kind="image", filename="a.png", mime_type="image/png", data=b"png")
    with pytest.raises(Rejected, match="enough rights"):
        await bridge.send_files(to, HELLO.replace(files=(photo,)))
    with pytest.raises(Rejected, match="button url") as refusal:
        await bridge.send_buttons(to, HELLO.replace(keys=((Key("Open", url="http://localhost/identity"),),)))
    assert not isinstance(refusal.value, MarkupRejected)
