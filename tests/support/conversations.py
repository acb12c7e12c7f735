"""Stored conversations on llama.cpp."""


class Talker:
    """One conversation. It uses the route on which the server's own `cache_n` comes through."""

    def __init__(self, name, key=None):
        self.headers = {"X-Corral-Conversation": name}
        self.headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self.name, self.tokens = name, 0

    async def turn(self, corral):
        """Returns whether the server still had the last turn's prompt."""
        text = "What is my name?" if self.tokens else f"My name is {self.name}. " * 4
        asked = {"model": "smol", "limit": 6, "stream": False, "temperature": 0}
        reply = await corral.chat(text, "/v1/chat/completions", self.headers, **asked)
        assert reply.status == 200, reply.body
        before, self.tokens = self.tokens, reply.json["usage"]["prompt_tokens"]
        self.said = reply.json["choices"][0]["message"]["content"]
        return reply.json["timings"]["cache_n"] >= before


async def take_turns(corral, talkers):
    return [await talker.turn(corral) for talker in talkers]
