from agentserve import skill


@skill
def hello(name: str) -> str:
    return f"Hello, {name}!"
