"""Skills, agents and the dispatcher. Nothing here touches a socket or imports a sibling package."""
