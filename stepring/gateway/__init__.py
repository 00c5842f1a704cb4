"""OpenAI's HTTP API over the reference scheduler. It needs the `gateway` extra.

A request's `body` is checked in `protocol` and tokenized in `prompts`. Its `generation` goes
through `routing` to an `instance`. Its tokens become text in `choice`, and JSON in `responses`.
So that none holds up the others, work on the loop is cut up by `pacing`, and the rest runs in
`input_threads`.
"""
