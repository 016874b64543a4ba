"""Keeps a conversation on the server, forks it, and moves it through a file's bytes."""

import os

from openai import OpenAI

from lwt_client import Sessions

url = os.environ.get("LWT_URL", "http://localhost:8000")
sessions = Sessions(OpenAI(base_url=f"{url}/v1", api_key="unused"))

session = sessions.create()
print(*session.stream("What is the capital of France?"), sep="")

branch = session.fork()
print(branch.chat("What is the capital of Japan?").choices[0].message.content)

copy = sessions.import_(branch.export())
print([each.info().turns for each in (session, branch, copy)])
