"""OpenAI's HTTP API over the reference scheduler. It needs the `gateway` extra.

A request's `body` is checked and planned in `protocol`, a chat is rendered in `conversation`, and
the text is tokenized in `prompts`. Its `generation` goes through `routing` to an `instance`. Its
tokens become text in `choice`, thinking and calls in `readers`, and JSON in `responses`. So that
none holds up the others, work on the loop is cut up by `pacing`, and the rest runs in
`input_threads`. `watching` gives it an id, a line in the log and its place in the `metrics`.
"""
