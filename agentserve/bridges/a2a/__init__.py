"""The agents over A2A.

Every binding turns a request into A2A 1.0 JSON for `Bridge`, which turns it into the dispatcher's calls.
`card` and `client` need neither a server nor the SDK.
"""
