"""The agents over A2A.

Every binding turns a request into A2A 1.0 JSON for `A2aBridge`, which turns it into the dispatcher's calls.
`card` needs neither a server nor the SDK.
"""
