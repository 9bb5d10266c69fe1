from agentserve import Agent, chat
from benchmarks.apps.durable import identify
from benchmarks.apps.scripted import scripted

agent = Agent("bench", auth=identify, skills=[chat(scripted("support"))])
