"""Agents of other frameworks as durable skills. A framework is imported only for an object that is its own."""
