from agentserve import Agent
from benchmarks.apps.smallest import add

agent = Agent("bench", skills=[add])
agent.skill(add, id="add_task", task=True)
