"""`on=` skills and `ctx.publish`. Neither opens a connection unless it is used."""

from __future__ import annotations

import logging

from agentserve.core.dispatch.triggers import Trigger, levels_stage, triggers_of
from agentserve.core.problems import SetupError
from agentserve.server.runtime import Runtime
from agentserve.tasks.publish_queue import PublishQueue

log = logging.getLogger("agentserve")

_REPLICA_RETENTION = 24 * 3600


def install(runtime: Runtime) -> None:
    triggers, prefix = triggers_of(runtime.dispatcher), runtime.reply_prefix
    for trigger in triggers:
        if prefix and trigger.pattern.overlaps(prefix):
            raise SetupError(
                f"Skill {trigger.skill} has on={trigger.pattern.text!r}, which overlaps {prefix}, where any "
                "caller can have a reply sent. Choose another topic, or another --mqtt-reply-prefix."
            )
    runtime.dispatcher.stages.append(levels_stage)
    if runtime.broker is None:
        for trigger in () if runtime.catalog.principals_given else triggers:
            log.warning(
                "MQTT is off, so skill %s hears nothing on %s. Run `agentserve run` with --mqtt.",
                trigger.skill,
                trigger.pattern.text,
            )
        return
    from agentserve.transports.mqtt.pubsub.sender import MqttSender

    sender, agents = MqttSender(*runtime.broker), [agent.key for agent in runtime.catalog]
    queue = PublishQueue(runtime.store, sender, agents, prefix, runtime.settings.lease)
    runtime.dispatcher.resources.publisher = queue
    # Ahead of tasks and listeners, since their skills may publish from their start to their end.
    runtime.services = {"mqtt_sender": sender, "publish_queue": queue, **runtime.services}
    if triggers:
        _subscribe(runtime, triggers)


def _subscribe(runtime: Runtime, triggers: list[Trigger]) -> None:
    from agentserve.transports.mqtt.connection import session_expiry
    from agentserve.transports.mqtt.pubsub import sessions
    from agentserve.transports.mqtt.pubsub.subscribers import CallSubscriber, SubscriberAccess, Subscribers
    from agentserve.transports.mqtt.pubsub.task_subscriber import TaskSubscriber

    settings, limits = runtime.settings, runtime.dispatcher.limits
    assert runtime.broker is not None
    access = SubscriberAccess(*runtime.broker, settings.device or None)
    # Together they leave half of `max_calls` to callers.
    room = max(1, min(limits.max_connection_calls, limits.max_calls // 2 // len(triggers)))
    kept = session_expiry(settings.device_retention if access.device else _REPLICA_RETENTION)
    tasks = [
        TaskSubscriber(one, access, runtime.store, settings.lease, kept) for one in triggers if one.skill.task
    ]
    calls = [CallSubscriber(one, access, room) for one in triggers if not one.skill.task]

    def sessions_changed(_: str | None) -> None:
        for subscriber in tasks:
            subscriber.sessions.changed.set()

    runtime.store.watchers[sessions.KIND] = sessions_changed
    runtime.services["topics"] = Subscribers([*tasks, *calls])
