import httpx
from common import MODEL_URL, SETTINGS, request, text_in
from telegram.ext import Application, MessageHandler, filters

model = httpx.AsyncClient(timeout=120, trust_env=False)


async def answer(update, context):
    async with model.stream("POST", MODEL_URL, json=request(update.message.text)) as response:
        reply = "".join([text_in(line) async for line in response.aiter_lines()])
    await update.message.reply_text(reply)


builder = Application.builder().token(SETTINGS["token"]).base_url(SETTINGS["api_url"] + "/bot")
application = builder.concurrent_updates(True).pool_timeout(120).read_timeout(120).connect_timeout(120).build()
application.add_handler(MessageHandler(filters.TEXT, answer))
application.run_polling()
