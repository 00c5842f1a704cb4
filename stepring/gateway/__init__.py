"""OpenAI's HTTP API over the reference scheduler. It needs the `gateway` extra.

A request goes from `app` through `routing` to an `instance`. Its tokens become text in `choice`,
and JSON in `responses`.
"""
