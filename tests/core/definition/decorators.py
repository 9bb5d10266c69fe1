"""Decorators from a module that knows none of the names in the functions that they wrap."""

import functools


def counted(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        wrapper.calls += 1
        return await function(*args, **kwargs)

    wrapper.calls = 0
    return wrapper


def passed_through(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
