"""Streams a completion with the OpenAI SDK (`pip install openai`)."""

import os

from openai import OpenAI

url = os.environ.get("LWT_URL", "http://localhost:8000")
client = OpenAI(base_url=f"{url}/v1", api_key="unused")

for chunk in client.completions.create(
    model="lwt-nano", prompt="What is the capital of France?", stream=True
):
    print(chunk.choices[0].text, end="", flush=True)
print()
